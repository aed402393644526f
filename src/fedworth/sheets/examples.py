"""A test set whose columns and classes have names, and so can be put in the model's order."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedworth.errors import FedworthError
from fedworth.names import Names, find_names, listed
from fedworth.sheets.cells import TRUTHS, read_number
from fedworth.text import as_text

NAME_CLASSES = "Name them in the order of the model's outputs, with --classes or as `classes` in the policy."
_SURE = 2  # standard errors


class Examples(tuple[Any, Any]):
    """The pair (inputs, labels), which remembers the names that it was read under."""

    source: str
    columns: Names  # of the inputs, in order; none if they were one array
    guessed_classes: Names | None  # for text labels that nothing put in order, the alphabet's
    _classes: Sequence[str] | None
    _inputs: Any
    _labels: Any

    def __new__(cls, source: str, inputs: Any, labels: Any, classes: Sequence[str] | None = None) -> Self:
        """`inputs` is an array, or a dict of columns."""
        numbers, guessed = _class_numbers(source, labels, classes)
        is_table = isinstance(inputs, dict)
        made = super().__new__(cls, (_side_by_side(source, inputs) if is_table else inputs, numbers))
        made.source, made.columns, made.guessed_classes = source, tuple(inputs) if is_table else (), guessed
        made._inputs, made._labels, made._classes = inputs, labels, classes
        return made

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.source, self[0], self[1]

    def arranged(self, columns: Sequence[str] | None, classes: Sequence[str] | None) -> Examples:
        inputs = self._inputs
        if columns and self.columns:
            inputs = {name: inputs[name] for name in find_columns(self.source, columns, self.columns)}
        return Examples(self.source, inputs, self._labels, classes or self._classes)


def in_models_order(test: Any, columns: Names | None, classes: Names | None) -> Any:
    """Any test set, with its inputs and labels matched by name if it has names and these are given."""
    if not (columns or classes) or not isinstance(test, tuple | list) or len(test) != 2:
        return test
    if isinstance(test, Examples):
        return test.arranged(columns, classes)
    inputs, labels = test
    if columns and hasattr(inputs, "iloc") and hasattr(inputs, "columns"):  # a DataFrame stays one
        names = {str(name): name for name in inputs.columns}
        if list(names.values()) != list(range(len(names))):
            inputs = inputs[[names[name] for name in find_columns("The test set", columns, list(names))]]
    if classes and _is_text(labels):
        labels = _class_numbers("The test set", labels, classes)[0]
    return test if inputs is test[0] and labels is test[1] else (inputs, labels)


def find_columns(source: str, wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    found = find_names(wanted, names)
    if missing := [repr(name) for name, spelling in found.items() if spelling is None]:
        raise FedworthError(
            f"{source} has no column {listed(missing)} for the model's inputs. It has {listed(names)}."
        )
    if len(set(found.values())) < len(found):
        raise FedworthError(
            f"{source} has one column for two of the inputs {listed(wanted)}. Spell them exactly."
        )
    return [str(spelling) for spelling in found.values()]


def check_guessed_classes(test: Examples, outputs: NDArray[Any]) -> None:
    """Refuse the alphabet's order unless the trained model's `outputs` [rows, classes] bear it out.

    For every two classes, the lead of one's output over the other's must be clearly greater on its own
    rows than on the other's. That holds for a weak or lopsided model too, and fails under any other order.
    """
    classes, labels = test.guessed_classes or (), np.asarray(test[1])
    outputs = np.asarray(outputs, np.float64).reshape(len(labels), -1)
    if outputs.shape[1] == 1 and len(classes) > 2:  # the model gives a class, and no scores
        outputs = (outputs == np.arange(len(classes))).astype(np.float64)
    elif outputs.shape[1] == 1:
        outputs = np.hstack([np.zeros_like(outputs), outputs])
    problem = f"{test.source} has text for labels, and nothing says which class is which output."
    if outputs.shape[1] != len(classes):
        raise FedworthError(
            f"{problem} It has {len(classes)} classes, and the model {outputs.shape[1]}. {NAME_CLASSES}"
        )
    leads = [outputs[labels == own, own, None] - outputs[labels == own] for own in range(len(classes))]
    means = np.array([lead.mean(0) for lead in leads])
    # One row shows no spread, and so proves nothing.
    errors = np.array([lead.var(0, ddof=1) / len(lead) if len(lead) > 1 else lead[0] ** 2 for lead in leads])
    doubtful = np.argwhere(np.triu(~(means + means.T > _SURE * np.sqrt(errors + errors.T)), 1))
    if len(doubtful):
        first, second = (classes[place] for place in doubtful[0])
        raise FedworthError(
            f"{problem} The trained model does not bear out the alphabet's order for {first!r} and "
            f"{second!r}. {NAME_CLASSES}"
        )


def _is_text(labels: Any) -> bool:
    if isinstance(labels, list | tuple):
        return bool(labels) and isinstance(labels[0], str)
    kind = getattr(getattr(labels, "dtype", None), "kind", None)
    return kind in ("U", "O", "T") and len(labels) > 0 and isinstance(np.asarray(labels).flat[0], str)


def _class_numbers(source: str, labels: Any, classes: Sequence[str] | None) -> tuple[Any, Names | None]:
    if not _is_text(labels):
        return (_renumbered(source, labels, classes) if classes else labels), None
    texts, places = np.unique(np.char.strip(np.asarray(labels, str)), return_inverse=True)
    names = tuple(texts.tolist())
    if not classes and len(names) == 1:
        raise FedworthError(
            f"Every label in {source} is {names[0]!r}, which may be any class. {NAME_CLASSES}"
        )
    if not classes:
        return places.reshape(np.shape(labels)).astype(np.float64), names
    return _looked_up(source, find_names(names, classes), classes)[places].reshape(np.shape(labels)), None


def _renumbered(source: str, labels: Any, classes: Sequence[str]) -> Any:
    """Classes may be named by numbers, as 1, 2, 3 or -1, 1 are. Under other names, numbers are places."""
    named = {TRUTHS.get(name.casefold(), read_number(name, ".")): name for name in classes}
    if None in named or np.ndim(labels) != 1:
        return labels
    numbers, places = np.unique(np.asarray(labels, np.float64), return_inverse=True)
    found = _looked_up(source, {as_text(n): named.get(n) for n in numbers.tolist()}, classes)[places]
    return found.astype(np.asarray(labels).dtype)  # the test set's hash depends on the type


def _looked_up(source: str, found: Mapping[str, str | None], classes: Sequence[str]) -> NDArray[np.float64]:
    for label, name in found.items():
        if name is None:
            raise FedworthError(
                f"{source} has the label {label!r}, which is none of the classes {listed(classes)}."
            )
    places = {name: place for place, name in enumerate(classes)}
    return np.array([places[str(name)] for name in found.values()], np.float64)


def _side_by_side(source: str, named: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    columns = list(named.values())
    if not columns:
        raise FedworthError(f"{source} has labels but no inputs.")
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0]  # whole inputs, such as images or token ids, keep their shape and type
    # In float64 whole numbers stay exact, for a model that takes them as ids.
    return np.hstack([column.reshape(len(column), -1) for column in columns], dtype=np.float64)
