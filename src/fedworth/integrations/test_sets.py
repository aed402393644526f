"""Test sets that are kept in files."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fedworth.errors import FedworthError
from fedworth.files import PathLike
from fedworth.integrations.array_files import SUFFIXES, read_arrays
from fedworth.integrations.test_tables import LABELS, NAME_LABEL, read_table
from fedworth.names import checked_names, listed
from fedworth.sheets.examples import Examples

_INPUTS = ("x", "input", "inputs", "features", "data", "images")


def read_test_set(
    path: PathLike,
    label: str | None = None,
    *,
    columns: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Examples:
    """Read a test set from arrays, Parquet, CSV or a spreadsheet.

    Args:
        path: The file.
        label: The array or column of labels, if its name does not show it.
        columns: A table's inputs, in the model's order. Without them, every other column but ids.
        classes: The labels' names, in the order of the model's outputs.

    Returns:
        The pair (inputs, labels). It keeps the names, so `value` can match them with the run's.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "test.csv")
    ...     _ = path.write_text("id,dose,age,label\\n1,0.5,61,ill\\n2,,35,well")
    ...     inputs, labels = read_test_set(path, columns=["age", "dose"], classes=["well", "ill"])
    >>> inputs.tolist(), labels.tolist()
    ([[61.0, 0.5], [35.0, nan]], [1.0, 0.0])
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FedworthError(f"There is no file {path}.")
    columns, classes = checked_names("columns", columns), checked_names("classes", classes)
    if path.suffix.lower() in SUFFIXES:
        return Examples(str(path), *_from_arrays(path, label), classes)
    return read_table(path, label, columns, classes)


def _from_arrays(path: Path, label: str | None) -> tuple[Any, Any]:
    arrays = read_arrays(path)
    if label is None and sorted(arrays) in (["0", "1"], ["arr_0", "arr_1"]):
        label = max(arrays)
    # A file may hold the training set too: x_train, y_train, x_test and y_test.
    names = [name for name in arrays if "test" in _words(name)]
    names = names if len(names) > 1 and label is None else list(arrays)
    label = _one(path, names, [label] if label else LABELS, NAME_LABEL)
    others = [name for name in names if name != label]
    if len(others) != 1:
        split = _words(label) - set(LABELS)
        others = [name for name in others if _words(name) - set(_INPUTS) == split] or others
    cure = "Save the inputs as x and the labels as y."
    return arrays[others[0] if len(others) == 1 else _one(path, others, _INPUTS, cure)], arrays[label]


def _one(path: Path, names: list[str], wanted: Collection[str], cure: str) -> str:
    found = [name for name in names if [name] == list(wanted)] or [
        name for name in names if any(_words(name) in (_words(w), _words(w) | {"test"}) for w in wanted)
    ]
    if len(found) != 1:
        raise FedworthError(
            f"{path} must have exactly one of {', '.join(wanted)} among its arrays ({listed(names)}). {cure}"
        )
    return found[0]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
