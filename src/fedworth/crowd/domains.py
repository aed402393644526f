"""The ranges in which the equations hold."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedworth.errors import FedworthError, refusing
from fedworth.sheets import Sheet

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Domain:
    low: float
    high: float
    ends: str = "[]"  # a round bracket leaves that end out

    def __str__(self) -> str:
        low = "at least" if self.ends[0] == "[" else "above"
        high = "at most" if self.ends[1] == "]" else "below"
        return f"{low} {self.low:g} and {high} {self.high:g}"

    def number(self, what: str, number: object) -> float:
        if isinstance(number, bool) or not isinstance(number, Real) or self._strays(np.array([number])):
            raise FedworthError(f"{what} must be {self}, not {number!r}.")
        return float(number)

    def array(self, what: str, numbers: ArrayLike) -> Floats:
        with refusing(f"{what} must be numbers", TypeError, ValueError):
            array = np.array(numbers, dtype=np.float64)
        for index in self._strays(array):
            entry = f" (entry {index + 1})" if array.ndim else ""
            raise FedworthError(f"{what} must be {self}, not {array.flat[index]:g}{entry}.")
        return array

    def column(self, sheet: Sheet, column: str) -> Floats:
        numbers = sheet.numbers(column)
        for index in self._strays(numbers):
            raise sheet.refusal(index, column, f"it must be {self}, not {numbers[index]:g}.")
        return numbers

    def _strays(self, numbers: Floats) -> list[int]:
        """The place of the first number outside, if there is one."""
        above = numbers >= self.low if self.ends[0] == "[" else numbers > self.low
        below = numbers <= self.high if self.ends[1] == "]" else numbers < self.high
        return list(np.flatnonzero(~(above & below))[:1])


def check(**settings: tuple[object, Domain]) -> None:
    for name, (number, domain) in settings.items():
        domain.number(f"`{name}`", number)


def plain_name(name: object) -> str:
    """Names that look alike are alike, however their accents are stored."""
    return unicodedata.normalize("NFC", str(name))


def names_in(sheet: Sheet, column: str) -> list[str]:
    names = list(map(plain_name, sheet.text(column)))
    if names[-1].casefold().rstrip(":") in ("total", "totals", "sum", "mean", "average"):
        raise sheet.refusal(len(names) - 1, column, f"{names[-1]!r} sums up the table. Remove that row.")
    return names


def device_names(sheet: Sheet) -> list[str]:
    """The names in the column `device`, or else the rows' numbers."""
    if "device" not in sheet:
        return [f"row {number}" for number in sheet.rows]
    names = names_in(sheet, "device")
    if len(set(names)) < len(names):
        first: dict[str, int] = {}
        for index, name in enumerate(names):
            if (earlier := first.setdefault(name, index)) != index:
                raise sheet.refusal(index, "device", f"{name!r} is also in row {sheet.rows[earlier]}.")
    return names


def row_counts(sheet: Sheet) -> Floats:
    """The column `rows`. They must be whole, so that 1.200 is not read as a little over one row."""
    sheet.whole_numbers("rows")
    return ROWS.column(sheet, "rows")


DEVICE_ALIASES: Mapping[str, list[str]] = {"device": ["name", "id", "device id", "device name", "client"]}
ROWS_ALIASES: Mapping[str, list[str]] = {
    "rows": [f"{start}{name}" for start in ("", "n ", "num ") for name in ("rows", "samples", "examples")]
}

UNIT = Domain(0, 1)
FRACTION = Domain(0, 1, "()")
UP_TO_ONE = Domain(0, 1, "(]")
BELOW_ONE = Domain(0, 1, "[)")
# These limits are far from any real figure, and keep every step of the arithmetic finite.
TARGET = Domain(1e-12, 1)
POSITIVE = Domain(1e-12, 1e15)
NOT_NEGATIVE = Domain(0, 1e15)
ROWS = Domain(1, 1e15)
RATE = Domain(0, 1e60)
OFFSET = Domain(-100, 0)
