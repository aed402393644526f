"""Who gets what."""

import csv
import io
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from fedworth.clients import Client
from fedworth.errors import refusing
from fedworth.files import PathLike, check_writable, write_atomically
from fedworth.policy import Policy
from fedworth.results import Result


@dataclass(frozen=True)
class Payout:
    pot: Decimal
    amounts: dict[Client, Decimal]
    # What each amount would be at the ends of its share's 95% interval. Empty for plain values.
    ranges: dict[Client, tuple[Decimal, Decimal]]
    # Why an amount does not simply follow the value.
    remarks: dict[Client, str]
    policy_warning: str | None  # set if this is not the policy that was agreed
    policy: Policy = field(repr=False)
    result: Result | None = field(repr=False)

    @cached_property
    def result_sha256(self) -> str | None:
        return self.result.sha256 if self.result else None

    def part(self, amount: Decimal) -> float:
        return float(Fraction(amount) / Fraction(self.pot))

    def to_csv(self) -> str:
        text = io.StringIO()
        # Quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside a name.
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerow(["member", "amount", "currency", "low", "high", "part of pot", "remark", "result"])
        for member, amount in self.amounts.items():
            low, high = (f"{end:f}" for end in self.ranges[member]) if self.ranges else ("", "")
            figures = f"{amount:f}", self.policy.currency, low, high, f"{self.part(amount):.6f}"
            writer.writerow([_inert(str(member)), *figures, self.remarks.get(member), self.result_sha256])
        return text.getvalue()

    def save_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        with refusing(f"Cannot write {path}", OSError):
            check_writable(Path(path), overwrite)
            # Without the mark, Excel does not read UTF-8.
            write_atomically(Path(path), "\N{BYTE ORDER MARK}" + self.to_csv())


def _inert(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip()[:1] in "=+-@\uff1d\uff0b\uff0d\uff20" or name[0] in "\t\r\n" else name
