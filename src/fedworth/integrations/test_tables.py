"""A test set in a table: which column is the label, and which are inputs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.errors import FedworthError, refusing
from fedworth.names import find_names, listed
from fedworth.sheets import read_sheet
from fedworth.sheets.cells import MISSING, TRUTHS, column_key, is_error, read_number
from fedworth.sheets.examples import Examples, find_columns

LABELS = ("label", "labels", "y", "target", "targets", "class")
NAME_LABEL = "Say which holds the labels with --label."
_ROW_NUMBER = re.compile(r"id|idx|index|row|row(id|no|number)|unnamed\d+|level0|indexlevel\d+")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid))|.*[a-z]I[dD]")


class Table(ABC):
    names: list[str]

    @abstractmethod
    def is_text(self, name: str) -> bool:
        """Whether it holds words. A column of numbers with a slip in it does not."""

    @abstractmethod
    def inputs(self, name: str) -> NDArray[Any]:
        """Numbers, and NaN for an empty cell."""

    @abstractmethod
    def labels(self, name: str, classes: Sequence[str] | None) -> NDArray[Any]:
        """Numbers or text. No cell may be empty."""


def open_table(path: Path, label: str | None, columns: Sequence[str] | None) -> Table:
    """`label`, or else any of `columns`, marks the header."""
    return _Parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _Sheet(path, label, columns)


def read_table(
    path: Path, label: str | None, columns: Sequence[str] | None, classes: Sequence[str] | None
) -> Examples:
    table = open_table(path, label, columns)
    inputs = find_columns(str(path), columns, table.names) if columns else None
    others = [name for name in table.names if name not in (inputs or ())]
    label = find_label(path, table, label, others, bool(inputs))
    if inputs is None:
        inputs = [name for name in others if name != label]
        inputs = [name for name in inputs if not is_identifier(table, name)] or inputs
    for name in filter(table.is_text, inputs):
        cure = "Save the numbers that the model takes" + ", or name the inputs with --columns" * (not columns)
        raise FedworthError(f"Column {name!r} of {path} holds text, which is no input for a model. {cure}.")
    return Examples(
        str(path), {name: table.inputs(name) for name in inputs}, table.labels(label, classes), classes
    )


def find_label(path: Path, table: Table, label: str | None, names: list[str], inputs_are_named: bool) -> str:
    if label is not None:
        found = find_names([label], table.names)[label]
        if (
            found is None
            and len(alike := [n for n in table.names if column_key(n) == column_key(label)]) == 1
        ):
            found = alike[0]
        if found is None:
            raise FedworthError(f"{path} has no column {label!r} among {listed(table.names)}. {NAME_LABEL}")
        if found not in names:
            raise FedworthError(f"Column {found!r} of {path} is one of the model's inputs. {NAME_LABEL}")
        return found
    found_names = [
        name for name in names if column_key(name).removesuffix("test").removeprefix("test") in LABELS
    ]
    rest = [name for name in names if name in found_names or not is_identifier(table, name)]
    if len(rest) > 2 and "x" in map(column_key, rest):  # beside x and more, y is a coordinate
        found_names = [name for name in found_names if column_key(name) != "y"]
    if not found_names and inputs_are_named and len(rest) == 1:
        return rest[0]
    if len(found_names) != 1:
        count = f"{len(found_names)} columns that may be" if found_names else "no column that is clearly"
        raise FedworthError(f"{path} has {count} the label, among {listed(names)}. {NAME_LABEL}")
    return found_names[0]


def is_identifier(table: Table, name: str) -> bool:
    """An id that repeats, such as a token's or a shop's, may be an input."""
    numbers_rows = _ROW_NUMBER.fullmatch(column_key(name))
    if not numbers_rows and not _IDENTIFIER.fullmatch(name):
        return False
    try:
        numbers = table.inputs(name)
    except FedworthError:
        return True
    is_whole = numbers.ndim == 1 and not (numbers % 1).any()
    return is_whole and (bool(numbers_rows) or len(np.unique(numbers)) == len(numbers))


class _Sheet(Table):
    def __init__(self, path: Path, label: str | None, columns: Sequence[str] | None) -> None:
        signs = [label] if label else [*LABELS, *(columns or ())]  # any of these marks the header
        try:
            self._sheet = read_sheet(path, [label or "label"], {label or "label": signs}, unique=False)
        except FedworthError as error:
            if label or "'label'" not in str(error):
                raise
            raise FedworthError(f"{error} {NAME_LABEL}") from error
        self.names = self._sheet.columns
        self._sample = self._sheet.only(np.arange(len(self._sheet)) % (1 + len(self._sheet) // 200) == 0)

    def is_text(self, name: str) -> bool:
        texts = [text for text in self._sampled(name) if not is_error(text)]
        words = [text for text in texts if all(read_number(text, mark) is None for mark in ".,")]
        return sum(word.casefold() not in TRUTHS for word in words) > len(texts) / 2

    def inputs(self, name: str) -> NDArray[Any]:
        truths = self._truths(name)
        return self._sheet.numbers(name, missing=True) if truths is None else truths

    def labels(self, name: str, classes: Sequence[str] | None) -> NDArray[Any]:
        texts = self._sheet.text(name)
        for row, text in enumerate(texts):
            if is_error(text):
                raise self._sheet.error_refusal(row, name, text)
        if classes and set(texts) <= set(classes):  # such as 1, 2 and 3+
            return np.array(texts)
        if (truths := self._truths(name)) is not None and not np.isnan(truths).any():
            return truths
        return np.array(texts) if self.is_text(name) else self._sheet.numbers(name)

    def _truths(self, name: str) -> NDArray[Any] | None:
        if any(text.casefold() not in TRUTHS for text in self._sampled(name)):
            return None
        texts = self._sheet.text(name, required=False)
        if all(text.casefold() in TRUTHS or text.casefold() in MISSING for text in texts):
            return np.array([TRUTHS.get(text.casefold(), np.nan) for text in texts])
        return None

    def _sampled(self, name: str) -> list[str]:
        return [text for text in self._sample.text(name, required=False) if text.casefold() not in MISSING]


class _Parquet(Table):
    def __init__(self, path: Path) -> None:
        import pandas as pd

        with refusing(f"Cannot read {path}", Exception):
            self._path, self._frame = path, pd.read_parquet(path).rename(columns=str)
        if self._frame.empty:
            raise FedworthError(f"{path} has no rows.")
        self.names = list(self._frame.columns)

    def is_text(self, name: str) -> bool:
        return any(isinstance(cell, str) for cell in self._frame[name].dropna()[:1])

    def inputs(self, name: str) -> NDArray[Any]:
        column = self._frame[name]
        cells = column.astype(object).where(column.notna(), np.nan) if column.hasnans else column
        with refusing(
            f"Column {name!r} of {self._path} must hold numbers, or lists of one length", ValueError
        ):
            numbers = np.array(_nested(cells.to_numpy()))
            if numbers.dtype.kind not in "biuf":
                raise ValueError(f"its first cell is {str(column.iloc[0])[:40]!r}.")
        return numbers

    def labels(self, name: str, classes: Sequence[str] | None) -> NDArray[Any]:
        for row in np.flatnonzero(self._frame[name].isna())[:1]:
            raise FedworthError(f"{self._path}, row {row + 1}, column {name!r}: the cell is empty.")
        return self._frame[name].to_numpy(str) if self.is_text(name) else self.inputs(name)


def _nested(cell: Any) -> Any:
    return [_nested(part) for part in cell] if getattr(cell, "dtype", None) == np.dtype(object) else cell
