"""The columns of a table, with errors that point at a cell."""

import copy
import math
import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedworth.errors import FedworthError
from fedworth.sheets.cells import (
    GROUPING,
    MISSING,
    column_key,
    decimal_marks,
    is_error,
    is_number,
    read_number,
)
from fedworth.sheets.workbooks import UNCALCULATED
from fedworth.text import as_text


class Sheet:
    """The rows under a header, without the empty ones. A column is named in any case and spacing."""

    def __init__(
        self,
        path: Path,
        separator: str,
        top: int,
        header: list[str],
        rows: Iterable[Any],
        known: Mapping[str, str],
    ) -> None:
        self.path, self._separator, self._header = path, separator, header
        self.columns = [name for name in header if name]
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(header):
            key = column_key(name)
            for spelling in {f"={name}", key, known.get(key, key)} - {"", "="}:  # "=" marks an exact name
                self._places.setdefault(spelling, []).append(place)
        self.rows: list[int] = []  # each row's number, as a spreadsheet program shows it
        cells: list[Any] = []
        width = len(header)
        for number, row in enumerate(rows, top + 1):
            if len(row) != width:
                if separator and any(cell.strip() for cell in row[width:]):
                    raise FedworthError(
                        f"{path}, row {number}: there are more cells than the header's {width}. "
                        f"Put quotes around any cell that holds {separator!r}."
                    )
                row = row[:width] + [""] * (width - len(row))
            if row != header and "".join(row if separator else map(str, row)).strip():
                cells += row
                self.rows.append(number)
        if not self.rows:
            raise FedworthError(f"{path} has no rows under its header.")
        self._cells = np.array(cells, dtype=object).reshape(-1, width)
        self._kept = np.arange(len(self.rows))
        self._table_mark = cache(partial(_one_mark, self._cells))  # shared with the parts that `only` makes

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: str) -> bool:
        return f"={column}" in self._places or column_key(column) in self._places

    def only(self, kept: NDArray[np.bool_]) -> Self:
        """The table with the rows where `kept` is true. They keep their numbers."""
        part = copy.copy(self)
        part._kept, part.rows = self._kept[kept], np.array(self.rows)[kept].tolist()
        return part

    def name(self, column: str) -> str:
        """The column as the header spells it, and as `columns` lists it."""
        return self._header[self._place(column)]

    def refusal(self, index: int, column: str, problem: str) -> FedworthError:
        """An error that points at a cell. `index` counts this sheet's rows from 0."""
        return FedworthError(f"{self.path}, row {self.rows[index]}, column {self.name(column)!r}: {problem}")

    def error_refusal(self, index: int, column: str, text: str) -> FedworthError:
        if text == UNCALCULATED:
            problem = (
                "its formula was saved without a result. Open the file in a spreadsheet program and save it."
            )
            return self.refusal(index, column, problem)
        return self.refusal(index, column, f"it shows the error {text}. Repair the cell, or delete the row.")

    def text(self, column: str, *, required: bool = True) -> list[str]:
        """The cells as typed, less the spaces around them: `007` and `NA` stay as they are."""
        cells = self._column(column)
        texts = list(map(str.strip if self._separator else as_text, cells))
        if required and "" in texts:
            raise self.refusal(texts.index(""), column, "the cell is empty.")
        # In a CSV file such text may be a name. In a workbook it is no text at all.
        for index, text in enumerate(texts if required and not self._separator else ()):
            if is_error(text):
                raise self.error_refusal(index, column, text)
        return texts

    def numbers(self, column: str, *, missing: bool = False) -> NDArray[np.float64]:
        """Finite numbers, with a decimal point or comma. With `missing`, an empty cell or NA is NaN."""
        cells = self._column(column)
        typed = cells if self._separator else [cell for cell in cells if not is_number(cell)]
        whole = "".join(typed if self._separator else map(str, typed))
        mark = self._decimal_mark(typed) if "." in whole or "," in whole else "."
        if mark and GROUPING[mark][0] not in whole and "_" not in whole and (self._separator or not typed):
            try:
                plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                if np.isfinite(numbers := np.array(plain, dtype=np.float64)).all():
                    return numbers
            except ValueError:
                pass  # Going cell by cell finds the culprit.
        if missing:
            given = np.array([text.casefold() not in MISSING for text in self.text(column, required=False)])
            numbers = np.full(len(self), np.nan)
            numbers[given] = self.only(given).numbers(column)
            return numbers
        return np.array([self._number(cell, mark, index, column) for index, cell in enumerate(cells)])

    def numbers_or_blanks(self, column: str) -> list[float | None]:
        cells = self._column(column)
        mark, texts = self._decimal_mark(cells), self.text(column, required=False)
        return [
            self._number(cell, mark, row, column) if texts[row] else None for row, cell in enumerate(cells)
        ]

    def whole_numbers(self, column: str) -> NDArray[np.int64]:
        numbers = self.numbers(column)
        for index in np.flatnonzero((numbers % 1 != 0) | (abs(numbers) > 2**53))[:1].tolist():
            raise self.refusal(index, column, f"{numbers[index]:g} is not a whole number of up to 15 digits.")
        return numbers.astype(np.int64)

    def _column(self, column: str) -> list[Any]:
        cells: list[Any] = self._cells[self._kept, self._place(column)].tolist()
        return cells

    def _place(self, column: str) -> int:
        places = self._places.get(f"={column}") or self._places.get(column_key(column), [])
        if len(places) != 1:
            count = f"{len(places)} columns named" if places else "no column"
            raise FedworthError(f"{self.path} has {count} {column!r}. It needs exactly one.")
        return places[0]

    def _decimal_mark(self, cells: list[Any]) -> str | None:
        """What the column shows, or failing that the rest of the table. 1.234 alone shows nothing."""
        return next(decimal_marks(cells), None) or self._table_mark()

    def _number(self, cell: Any, mark: str | None, index: int, column: str) -> float:
        if is_number(cell):
            return float(cell)
        if not (text := as_text(cell)):
            raise self.refusal(index, column, "the cell is empty.")
        if is_error(text):
            raise self.error_refusal(index, column, text)
        if not mark and self._separator == "," and "," not in text:
            mark = "."
        readings = {read_number(text, each) for each in mark or ".,"} - {None}
        if len(readings) > 1:
            plain, decimal = re.sub("[.,]", "", text), text.replace(",", ".") + "0"
            raise self.refusal(index, column, f"{text!r} is ambiguous. Write {plain} or {decimal}.")
        if not readings and any(read_number(text, each) is not None for each in ".,"):
            raise self.refusal(index, column, f"other cells have {mark!r} as decimal mark, but not {text!r}.")
        if (number := next(iter(readings), None)) is None or not math.isfinite(number):
            raise self.refusal(index, column, f"{text[:40]!r} is not a finite number.")
        return number


def _one_mark(cells: NDArray[Any]) -> str | None:
    marks = set(decimal_marks(set(cells.flat)))
    return marks.pop() if len(marks) == 1 else None
