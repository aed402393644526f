"""Models and data named on the command line."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedworth.errors import FedworthError, refusing
from fedworth.text import legible

if TYPE_CHECKING:
    from fedworth.names import Names
    from fedworth.sheets.examples import Examples


def function(name: str) -> Callable[..., Any]:
    """What `package.module:function` or `file.py:function` names."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise FedworthError(f"Name a factory as package.module:function or file.py:function, not {name!r}.")
    with _users_code(name):
        found: Callable[..., Any] = attrgetter(attribute)(_import(source))
        if not callable(found):
            raise TypeError("it is not a function")
    return found


def metric_choice(metric: str | None) -> Callable[..., Any] | str | None:
    """A built-in metric's name, or the function that `file.py:function` names."""
    return function(metric) if metric and ":" in metric else metric


def factory(name: str) -> Callable[[], Any]:
    def call() -> Any:
        with _users_code(name):
            return function(name)()

    return call


@contextmanager
def _users_code(name: str) -> Iterator[None]:
    # What it prints must not end up in our JSON.
    with refusing(f"Cannot load {name}", Exception, SystemExit), redirect_stdout(sys.stderr):
        yield


def model_names(run: Path | None, policy: object, columns: str | None, classes: str | None) -> dict[str, Any]:
    """The model's `columns` and `classes`, from the run, the policy or the options."""
    from fedworth.names import agreed_names
    from fedworth.run.reader import read_header

    # If the run is damaged, opening it will say how.
    header = None
    with suppress(FedworthError):
        header = read_header(run) if run else None
    options = {"columns": columns, "classes": classes}
    return {term: agreed_names(term, header, policy, option) for term, option in options.items()}


def load_test_set(
    spec: str, label: str | None = None, columns: Names | None = None, classes: Names | None = None
) -> Any:
    """The test set in a file, or from a factory. `label` names a file's array or column of labels."""
    from fedworth.integrations.test_sets import read_test_set
    from fedworth.sheets.examples import in_models_order

    # A Windows path has a colon too, but no function's name after it.
    is_factory = ":" in spec and all(part.isidentifier() for part in spec.rpartition(":")[2].split("."))
    if not is_factory or Path(spec).is_file():
        if spec.lower().endswith(".py"):
            raise FedworthError(f"Name the function that returns the test set, as in {spec}:test_set.")
        test = read_test_set(spec, label, columns=columns, classes=classes)
        _show_order(test, bool(columns))
        return test
    if label is not None:
        raise FedworthError("--label is for a test set in a file. A factory returns its own labels.")
    return in_models_order(factory(spec)(), columns, classes)


def _show_order(test: Examples, is_named: bool) -> None:
    """On stderr, so that it does not end up in our JSON."""
    from fedworth.names import listed

    if test.columns:
        how = "matched by name" if is_named else "in the file's order (name the model's order with --columns)"
        print(legible(f"Inputs, {how}: {listed(test.columns, 60)}."), file=sys.stderr)
    if test.guessed_classes:
        how = "in the alphabet's order, if the trained model bears that out"
        print(legible(f"Classes, {how}: {listed(test.guessed_classes, 60)}."), file=sys.stderr)


def _import(source: str) -> Any:
    if not source.lower().endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    name = f"_fedworth_user_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise FedworthError(f"There is no file {source}.")
        sys.path.insert(0, str(path.parent))  # as `python file.py` would
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
