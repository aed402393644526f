"""Tables that people type or save: CSV with any separator, or a spreadsheet."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.errors import FedworthError, refusing

MOST_BYTES = 500 * 10**6
_TITLE_ROWS = 100
_SEPARATORS = "\t,;| "
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_GROUPING = {".": ",' \u2019\xa0\u202f", ",": ".' \u2019\xa0\u202f"}  # by decimal mark
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d?\d?([{marks}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, marks in _GROUPING.items()
}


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
            key = _key(name)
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

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, column: str) -> bool:
        return f"={column}" in self._places or _key(column) in self._places

    def name(self, column: str) -> str:
        """The column as the header spells it, and as `columns` lists it."""
        return self._header[self._place(column)]

    def refusal(self, index: int, column: str, problem: str) -> FedworthError:
        """An error that points at a cell. `index` counts this sheet's rows from 0."""
        return FedworthError(f"{self.path}, row {self.rows[index]}, column {self.name(column)!r}: {problem}")

    def text(self, column: str, *, required: bool = True) -> list[str]:
        """The cells as typed, less the spaces around them: `007` and `NA` stay as they are."""
        cells = self._cells[:, self._place(column)].tolist()
        texts = list(map(str.strip if self._separator else _text, cells))
        if required and "" in texts:
            raise self.refusal(texts.index(""), column, "the cell is empty.")
        return texts

    def numbers(self, column: str) -> NDArray[np.float64]:
        """Finite numbers, written with a decimal point or a decimal comma."""
        cells = self._cells[:, self._place(column)].tolist()
        typed = cells if self._separator else [cell for cell in cells if not _is_number(cell)]
        whole = "".join(typed if self._separator else map(str, typed))
        mark = self._decimal_mark(typed) if "." in whole or "," in whole else "."
        if mark and _GROUPING[mark][0] not in whole and "_" not in whole and (self._separator or not typed):
            try:
                plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                if np.isfinite(numbers := np.array(plain, dtype=np.float64)).all():
                    return numbers
            except ValueError:
                pass  # Going cell by cell finds the culprit.
        return np.array([self._number(cell, mark, index, column) for index, cell in enumerate(cells)])

    def numbers_or_blanks(self, column: str) -> list[float | None]:
        cells = self._cells[:, self._place(column)].tolist()
        mark, texts = self._decimal_mark(cells), self.text(column, required=False)
        return [
            self._number(cell, mark, row, column) if texts[row] else None for row, cell in enumerate(cells)
        ]

    def whole_numbers(self, column: str) -> NDArray[np.int64]:
        numbers = self.numbers(column)
        for index in np.flatnonzero((numbers % 1 != 0) | (abs(numbers) > 2**53))[:1].tolist():
            raise self.refusal(index, column, f"{numbers[index]:g} is not a whole number of up to 15 digits.")
        return numbers.astype(np.int64)

    def _place(self, column: str) -> int:
        places = self._places.get(f"={column}") or self._places.get(_key(column), [])
        if len(places) != 1:
            count = f"{len(places)} columns named" if places else "no column"
            raise FedworthError(f"{self.path} has {count} {column!r}. It needs exactly one.")
        return places[0]

    def _decimal_mark(self, cells: list[Any]) -> str | None:
        """What the column shows, or failing that the rest of the table. 1.234 alone shows nothing."""
        return next(_decimal_marks(cells), None) or self._table_mark

    @cached_property
    def _table_mark(self) -> str | None:
        marks = set(_decimal_marks(set(self._cells.flat)))
        return marks.pop() if len(marks) == 1 else None

    def _number(self, cell: Any, mark: str | None, index: int, column: str) -> float:
        if _is_number(cell):
            return float(cell)
        if not (text := _text(cell)):
            raise self.refusal(index, column, "the cell is empty.")
        if not mark and self._separator == "," and "," not in text:
            mark = "."
        readings = {_read(text, each) for each in mark or ".,"} - {None}
        if len(readings) > 1:
            plain, decimal = re.sub("[.,]", "", text), text.replace(",", ".") + "0"
            raise self.refusal(index, column, f"{text!r} is ambiguous. Write {plain} or {decimal}.")
        if not readings and any(_read(text, each) is not None for each in ".,"):
            raise self.refusal(index, column, f"other cells have {mark!r} as decimal mark, but not {text!r}.")
        if (number := next(iter(readings), None)) is None or not math.isfinite(number):
            raise self.refusal(index, column, f"{text[:40]!r} is not a finite number.")
        return number


def read_sheet(path: str | Path, needs: Sequence[str], aliases: Mapping[str, Sequence[str]] = {}) -> Sheet:
    """Read the table whose header has the columns `needs`. `aliases` lists other names for a column."""
    path = Path(path)
    known = {_key(other): _key(name) for name, others in aliases.items() for other in others}
    with (
        refusing(f"Cannot read {path}", OSError, csv.Error),
        refusing(f"{path} is not UTF-8 text. Save it as CSV UTF-8 or as .xlsx. The cause", UnicodeError),
    ):
        if path.stat().st_size > MOST_BYTES:
            raise FedworthError(f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB for a table.")
        tabs = _tabs(path) if path.suffix.lower() in _SPREADSHEETS else {}
        texts = {} if tabs else {separator: _rows(path, separator, strict=False) for separator in _SEPARATORS}
        headers = _headers(path, {**tabs, **texts}, needs, known)
        if tabs and len(headers) > 1:
            raise FedworthError(
                f"{path} has such a table on several sheets ({', '.join(headers)}). Keep one."
            )
        # Titles and names hold spaces too, so a space separates only where nothing else does.
        view = max(headers, key=lambda view: (view != " ", len(headers[view][1])))
        top, header = headers[view]
        while not header[-1]:
            header.pop()
        meant = [known.get(key, key) for key in map(_key, header)]
        for name in needs:
            if (count := meant.count(_key(name))) > 1:
                raise FedworthError(f"{path} has {count} columns named {name!r}. It needs exactly one.")
        body = islice(tabs[view] if tabs else _rows(path, view, strict=True), top, None)
        return Sheet(path, "" if tabs else view, top, header, body, known)


def _headers(
    path: Path, views: Mapping[str, Iterable[Any]], needs: Sequence[str], known: Mapping[str, str]
) -> dict[str, tuple[int, list[str]]]:
    """In each view of the file that has one, the fullest early row that names all of `needs`."""
    wanted, headers = set(map(_key, needs)), {}
    nearest: set[str] = set()
    for view, rows in views.items():
        fullest = 0
        for number, row in enumerate(islice(rows, _TITLE_ROWS), 1):
            names = list(map(_text, row))
            found = wanted & {known.get(key, key) for key in map(_key, names)}
            nearest = max(nearest, found, key=len)
            if found == wanted and (filled := sum(map(bool, names))) > fullest:
                headers[view], fullest = (number, names), filled
    if not headers:
        missing = ", ".join(repr(name) for name in needs if _key(name) not in nearest)
        raise FedworthError(f"{path} has no column {missing}. Its header must name: {', '.join(needs)}.")
    return headers


def _rows(path: Path, separator: str, strict: bool) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            yield from rows
        except csv.Error as error:
            if strict:
                raise FedworthError(f"{path}, line {rows.line_num}: {error}. Check the quotes.") from error


def _tabs(path: Path) -> dict[str, list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook

    with (
        refusing(f"Cannot read {path} as a spreadsheet", CalamineError),
        CalamineWorkbook.from_path(path) as book,
    ):
        tabs = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names}
        return {name: tab.to_python(skip_empty_area=False) for name, tab in tabs.items()}


def _key(name: str) -> str:
    """`Train_Time (s)` and `train time` are one name."""
    return re.sub(r"(?<=.)[(\[].*[)\]]$|[\W_]", "", name.casefold())


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def _read(text: str, mark: str) -> float | None:
    digits = text.replace("−", "-").removesuffix("%").rstrip()
    if not _NUMBER[mark].fullmatch(digits):
        return None
    number = float(re.sub(f"[{_GROUPING[mark]}]", "", digits).replace(",", "."))
    return number / 100 if text.endswith("%") else number


def _decimal_marks(cells: Iterable[object]) -> Iterator[str]:
    """The decimal mark of each cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            marks = [mark for mark in ".," if _read(cell.strip(), mark) is not None]
            if len(marks) == 1:
                yield marks[0]
