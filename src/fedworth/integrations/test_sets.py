"""Test sets that are kept in files."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike
from fedworth.integrations.array_files import SUFFIXES, read_arrays
from fedworth.sheets import read_sheet

_LABELS = ("label", "labels", "y", "target", "targets", "class")
_INPUTS = ("x", "input", "inputs", "features", "data", "images")
_CURE = "Say which holds the labels with --label."


def read_test_set(path: PathLike, label: str | None = None) -> tuple[Any, Any]:
    """(inputs, labels) from arrays, Parquet, CSV or a spreadsheet.

    `label` names the array or column of labels. In a table, every other column is an input.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FedworthError(f"There is no file {path}.")
    if path.suffix.lower() in SUFFIXES:
        return _from_arrays(path, label)
    if path.suffix.lower() in (".parquet", ".pq"):
        return _from_parquet(path, label)
    return _from_sheet(path, label)


def _from_arrays(path: Path, label: str | None) -> tuple[Any, Any]:
    arrays = read_arrays(path)
    if label is None and sorted(arrays) in (["0", "1"], ["arr_0", "arr_1"]):
        label = max(arrays)
    # A file may hold the training set too: x_train, y_train, x_test and y_test.
    names = [name for name in arrays if "test" in _words(name)]
    names = names if len(names) > 1 and label is None else list(arrays)
    label = _one(path, "arrays", names, [label] if label else _LABELS, _CURE)
    others = [name for name in names if name != label]
    if len(others) != 1:
        split = _words(label) - set(_LABELS)
        others = [name for name in others if _words(name) - set(_INPUTS) == split] or others
    cure = "Save the inputs as x and the labels as y."
    return arrays[others[0] if len(others) == 1 else _one(path, "arrays", others, _INPUTS, cure)], arrays[
        label
    ]


def _from_parquet(path: Path, label: str | None) -> tuple[Any, Any]:
    import pandas as pd

    with refusing(f"Cannot read {path}", Exception):
        table = pd.read_parquet(path).rename(columns=str)
    label = _one(path, "columns", list(table.columns), [label] if label else _LABELS, _CURE)
    if table.empty:
        raise FedworthError(f"{path} has no rows.")
    columns = {name: _numbers(path, name, table[name].to_numpy()) for name in table.columns}
    labels = columns.pop(label)
    return _side_by_side(path, list(columns.values())), labels


def _from_sheet(path: Path, label: str | None) -> tuple[Any, Any]:
    try:
        sheet = read_sheet(path, [label or "label"], {} if label else {"label": _LABELS})
    except FedworthError as error:
        if label or "'label'" not in str(error):
            raise
        raise FedworthError(f"{error} {_CURE}") from error
    label = sheet.name(label or "label")
    return _side_by_side(
        path, [sheet.numbers(name) for name in sheet.columns if name != label]
    ), sheet.numbers(label)


def _numbers(path: Path, name: str, cells: NDArray[Any]) -> NDArray[Any]:
    with refusing(f"Column {name!r} of {path} must hold numbers, or lists of one length", ValueError):
        numbers = np.array(_nested(cells))
        if numbers.dtype.kind not in "biuf":
            raise ValueError(f"its first cell is {str(cells[0])[:40]!r}, and it may have empty ones.")
    return numbers


def _nested(cell: Any) -> Any:
    return [_nested(part) for part in cell] if getattr(cell, "dtype", None) == np.dtype(object) else cell


def _side_by_side(path: Path, columns: list[NDArray[Any]]) -> NDArray[Any]:
    if not columns:
        raise FedworthError(f"{path} has labels but no inputs.")
    if len(columns) == 1 and columns[0].ndim > 1:
        return columns[0]  # whole inputs, such as images or token ids, keep their shape and type
    return np.hstack([column.reshape(len(column), -1) for column in columns], dtype=np.float64)


def _one(path: Path, kind: str, names: list[str], wanted: Collection[str], cure: str) -> str:
    found = [name for name in names if [name] == list(wanted)] or [
        name for name in names if any(_words(name) in (_words(w), _words(w) | {"test"}) for w in wanted)
    ]
    if len(found) != 1:
        listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        raise FedworthError(
            f"{path} must have exactly one of {', '.join(wanted)} among its {kind} ({listed}). {cure}"
        )
    return found[0]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
