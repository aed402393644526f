"""Finding the table in a file."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from fedworth.errors import FedworthError, refusing
from fedworth.sheets.cells import column_key
from fedworth.sheets.sheet import Sheet
from fedworth.sheets.workbooks import read_tabs
from fedworth.text import as_text

MOST_BYTES = 500 * 10**6
_TITLE_ROWS = 100
_SEPARATORS = "\t,;| "
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheet(
    path: str | Path, needs: Sequence[str], aliases: Mapping[str, Sequence[str]] = {}, unique: bool = True
) -> Sheet:
    """Read the table whose header has the columns `needs`. `aliases` lists other names for a column.

    Unless `unique` is false, only one column may go by each of `needs`.
    """
    path = Path(path)
    known = {column_key(other): column_key(name) for name, others in aliases.items() for other in others}
    with (
        refusing(f"Cannot read {path}", OSError, csv.Error),
        refusing(f"{path} is not UTF-8 text. Save it as CSV UTF-8 or as .xlsx. The cause", UnicodeError),
    ):
        if path.stat().st_size > MOST_BYTES:
            raise FedworthError(f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB for a table.")
        tabs = read_tabs(path) if path.suffix.lower() in _SPREADSHEETS else {}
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
        meant = [known.get(key, key) for key in map(column_key, header)]
        for name in needs if unique else ():
            if (count := meant.count(column_key(name))) > 1:
                raise FedworthError(f"{path} has {count} columns named {name!r}. It needs exactly one.")
        body = islice(tabs[view] if tabs else _rows(path, view, strict=True), top, None)
        return Sheet(path, "" if tabs else view, top, header, body, known)


def _headers(
    path: Path, views: Mapping[str, Iterable[Any]], needs: Sequence[str], known: Mapping[str, str]
) -> dict[str, tuple[int, list[str]]]:
    """In each view of the file that has one, the widest early row that names all of `needs`."""
    wanted, headers = set(map(column_key, needs)), {}
    nearest: set[str] = set()
    for view, rows in views.items():
        widest = 0
        for number, row in enumerate(islice(rows, _TITLE_ROWS), 1):
            names = list(map(as_text, row))
            found = wanted & {known.get(key, key) for key in map(column_key, names)}
            nearest = max(nearest, found, key=len)
            # A header may have no name for the index, and a row under it may hold a column's name.
            width = max((place for place, name in enumerate(names, 1) if name), default=0)
            if found == wanted and width > widest:
                headers[view], widest = (number, names), width
    if not headers:
        missing = ", ".join(repr(name) for name in needs if column_key(name) not in nearest)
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
