"""Users' text, made safe to show in a terminal, a page or a plot."""

import re

from fedworth.errors import FedworthError

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(cell: object) -> str:
    """A spreadsheet keeps the name 7 as the number 7.0."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def legible(text: object) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def checked_text(what: str, text: str) -> str:
    """Refuse the half of a character that decoding with the wrong encoding leaves. No file can hold it."""
    if _SURROGATE.search(text):
        raise FedworthError(
            f"{what} is not valid text: {text!r}. Decode it with the encoding it was saved in."
        )
    return text
