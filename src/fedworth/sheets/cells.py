"""Names and numbers, as people type them."""

import re
from collections.abc import Iterable, Iterator

GROUPING = {".": ",' \u2019\xa0\u202f", ",": ".' \u2019\xa0\u202f"}  # by decimal mark
MISSING = frozenset(("", "na", "n/a", "nan", "null", "none", "<na>", "?"))  # in lower case
TRUTHS = {"false": 0.0, "true": 1.0}
_ERROR = re.compile(r"#(N/A|[A-Z][A-Z_/0]*[!?])")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d?\d?([{marks}]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, marks in GROUPING.items()
}


def column_key(name: str) -> str:
    """`Train_Time (s)` and `train time` are one name."""
    return re.sub(r"(?<=.)[(\[].*[)\]]$|[\W_]", "", name.casefold())


def is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def is_error(text: str) -> bool:
    """Whether a spreadsheet program shows this in place of a value, as it does #REF! and #DIV/0!."""
    return text.startswith("#") and bool(_ERROR.fullmatch(text))


def read_number(text: str, mark: str) -> float | None:
    digits = text.replace("−", "-").removesuffix("%").rstrip()
    if not _NUMBER[mark].fullmatch(digits):
        return None
    number = float(re.sub(f"[{GROUPING[mark]}]", "", digits).replace(",", "."))
    return number / 100 if text.endswith("%") else number


def decimal_marks(cells: Iterable[object]) -> Iterator[str]:
    """The decimal mark of each cell that can be read in only one way."""
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            marks = [mark for mark in ".," if read_number(cell.strip(), mark) is not None]
            if len(marks) == 1:
                yield marks[0]
