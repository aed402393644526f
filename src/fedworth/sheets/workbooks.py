"""The cells of a spreadsheet. One with no value to read is text, so that it never passes for an empty one."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fedworth.errors import refusing

UNCALCULATED = "#UNCALCULATED!"  # a formula that was saved without its result


def read_tabs(path: Path) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineError, CalamineWorkbook, CellError

    failures = CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError, ValueError
    with (
        refusing(f"Cannot read {path} as a spreadsheet", *failures),
        CalamineWorkbook.from_path(path) as book,
    ):
        tabs = {}
        for name in book.sheet_names:
            tab = book.get_sheet_by_name(name, load_merged_cells=False)
            tabs[name] = [
                [cell.value if isinstance(cell, CellError) else cell for cell in row]
                for row in tab.to_python(skip_empty_area=False, preserve_errors=True)
            ]
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            for name, row, column in _uncalculated(path):
                rows = tabs[name]
                rows += ([] for _ in range(row + 1 - len(rows)))
                rows[row] += [""] * (column + 1 - len(rows[row]))
                rows[row][column] = UNCALCULATED
    return tabs


def _uncalculated(path: Path) -> Iterator[tuple[str, int, int]]:
    """The tab, row and column of each formula that a library wrote, and no spreadsheet program has opened."""
    with zipfile.ZipFile(path) as archive:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}"))
            for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        files = {link.get("Id"): link.attrib["Target"].removeprefix("/xl/") for link in links}
        # XlsxWriter gives every formula the result 0, and asks for them to be worked out on opening.
        stale = any(part.get("fullCalcOnLoad") in ("1", "true") for part in book.iterfind("{*}calcPr"))
        for tab in book.iterfind("{*}sheets/{*}sheet"):
            link = next(value for key, value in tab.items() if key.endswith("}id"))
            content = archive.read(f"xl/{files[link]}")
            if not re.search(rb"[<:]f[\s>/]", content):
                continue
            formulas = ElementTree.fromstring(content).findall(".//{*}c[{*}f][@r]")
            all_zero = stale and all(cell.findtext("{*}v") == "0" for cell in formulas)
            for cell in formulas:
                if all_zero or (not cell.findtext("{*}v") and cell.get("t") not in ("str", "inlineStr")):
                    yield tab.attrib["name"], *_place(cell.attrib["r"])


def _place(reference: str) -> tuple[int, int]:
    """B3 is row 2 and column 1."""
    if not (match := re.fullmatch("([A-Z]{1,3})([0-9]{1,7})", reference)):
        raise ValueError(f"{reference!r} names no cell")
    column = sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(match[1][::-1]))
    return int(match[2]) - 1, column - 1
