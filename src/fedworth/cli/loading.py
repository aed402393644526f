"""Models and data named on the command line."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from operator import attrgetter
from pathlib import Path
from typing import Any

from fedworth.errors import FedworthError, refusing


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


def load_test_set(spec: str, label: str | None = None) -> Any:
    """The test set in a file, or from a factory. `label` names a file's array or column of labels."""
    from fedworth.integrations.test_sets import read_test_set

    # A Windows path has a colon too, but no function's name after it.
    is_factory = ":" in spec and all(part.isidentifier() for part in spec.rpartition(":")[2].split("."))
    if not is_factory or Path(spec).is_file():
        if spec.lower().endswith(".py"):
            raise FedworthError(f"Name the function that returns the test set, as in {spec}:test_set.")
        return read_test_set(spec, label)
    if label is not None:
        raise FedworthError("--label is for a test set in a file. A factory returns its own labels.")
    return factory(spec)()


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
