"""Who gets what."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Self

from fedworth.clients import Client
from fedworth.errors import refusing
from fedworth.files import PathLike, save_text
from fedworth.payouts.saved import Instalment, Line, SavedPayout, is_payout_file
from fedworth.policy import Policy
from fedworth.policy.money import as_money, in_units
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
    # Each member's part of all pots so far. Without earlier ones, its amount.
    due: dict[Client, Decimal] = field(default_factory=dict, repr=False)
    # The value that each was paid by, after the policy's rules. Excluded members have none.
    claims: dict[Client, float] = field(default_factory=dict, repr=False)
    # The instalments before this one. Each holds its own, so comparing them all again would take ages.
    earlier: tuple[Payout, ...] = field(default=(), repr=False, compare=False)

    @property
    def chain(self) -> tuple[Payout, ...]:
        """Every instalment so far, ending with this one."""
        return (*self.earlier, self)

    @cached_property
    def total(self) -> Decimal:
        """The sum of all pots so far."""
        return self._sum(payout.pot for payout in self.chain)

    @cached_property
    def paid_so_far(self) -> dict[Client, Decimal]:
        """To each member, with this instalment."""
        return {m: self._sum(each.amounts.get(m, Decimal()) for each in self.chain) for m in self.amounts}

    @cached_property
    def balance(self) -> dict[Client, Decimal]:
        """What each member is still short of its due. It is negative for one who was paid ahead."""
        return {m: self._sum([self.due[m], paid.copy_negate()]) for m, paid in self.paid_so_far.items()}

    @property
    def agreed_policy(self) -> str:
        """The hash that the run holds or, failing that, of the policy that the result was valued under."""
        return agreed_hash(self.result) or ""

    @property
    def needs_policy_file(self) -> bool:
        """Whether the result alone does not say how the pot was split."""
        return self.policy.sha256 != ((self.result and self.result.policy) or Policy()).sha256

    def _sum(self, amounts: Iterable[Decimal]) -> Decimal:
        """In whole units, which no decimal context can round."""
        return as_money(sum(in_units(each, self.policy.decimals) for each in amounts), self.policy.decimals)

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
        # Without the mark, Excel does not read UTF-8.
        save_text(path, "\N{BYTE ORDER MARK}" + self.to_csv(), overwrite)

    def to_json(self) -> str:
        return SavedPayout(instalments=tuple(map(_as_saved, self.chain))).to_json()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save it as JSON, with its result, its policy and all earlier instalments."""
        save_text(path, self.to_json(), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        chain: list[Self] = []
        with refusing("A saved payout is named by the path of its file", TypeError):
            file = Path(path)
        for saved in SavedPayout.read(file).instalments:
            lines = saved.lines
            payout = cls(
                pot=saved.pot,
                amounts={line.member: line.amount for line in lines},
                ranges={line.member: line.range for line in lines if line.range},
                remarks={line.member: line.remark for line in lines if line.remark},
                policy_warning=saved.policy_warning,
                policy=saved.policy,
                result=saved.result,
                due={line.member: line.due for line in lines},
                claims={line.member: line.claim for line in lines if line.claim is not None},
                earlier=tuple(chain),
            )
            chain.append(payout)
        return chain[-1]


def load_either(path: PathLike) -> Payout | Result:
    return Payout.load(path) if is_payout_file(path) else Result.load(path)


def agreed_hash(result: Result | None) -> str | None:
    return (result.agreed_policy or (result.policy.sha256 if result.policy else None)) if result else None


def _as_saved(payout: Payout) -> Instalment:
    lines = tuple(
        Line(
            member=member,
            amount=amount,
            due=payout.due[member],
            range=payout.ranges.get(member),
            claim=payout.claims.get(member),
            remark=payout.remarks.get(member),
        )
        for member, amount in payout.amounts.items()
    )
    warning = payout.policy_warning
    return Instalment(
        pot=payout.pot, lines=lines, policy_warning=warning, policy=payout.policy, result=payout.result
    )


def _inert(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip()[:1] in "=+-@\uff1d\uff0b\uff0d\uff20" or name[0] in "\t\r\n" else name
