"""A payout as a file. It holds the amounts as they were paid, so opening it recomputes nothing."""

import json
from decimal import Decimal
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, model_validator

from fedworth.clients import Client
from fedworth.errors import refusing
from fedworth.files import Document, PathLike, Record
from fedworth.policy import Policy
from fedworth.policy.money import in_units
from fedworth.results import Result


class Line(Record):
    member: Client
    amount: Decimal = Field(ge=0, max_digits=60)
    due: Decimal = Field(ge=0, max_digits=60)
    range: tuple[Decimal, Decimal] | None
    claim: float | None
    remark: str | None


class Instalment(Record):
    pot: Decimal = Field(gt=0, max_digits=60)
    lines: tuple[Line, ...]
    policy_warning: str | None
    policy: Policy
    result: Result | None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        decimals, members = self.policy.decimals, [line.member for line in self.lines]
        if sum(in_units(line.amount, decimals) for line in self.lines) != in_units(self.pot, decimals):
            raise ValueError("its amounts do not sum to its pot")
        if members != list(self.result.values if self.result else dict.fromkeys(members)):
            raise ValueError("it does not list each member once")
        return self


class SavedPayout(Document):
    FORMAT: ClassVar[str] = "fedworth payout"
    VERSION: ClassVar[int] = 2

    instalments: tuple[Instalment, ...] = Field(min_length=1)  # the payout itself is the last


def is_payout_file(path: PathLike) -> bool:
    """A file that is neither is left to the result's reader, to refuse."""
    with refusing(f"Cannot read {path}", OSError):
        content = Path(path).read_bytes()
    try:
        return bool(json.loads(content)["format"] == SavedPayout.FORMAT)
    except ValueError, RecursionError, LookupError, TypeError:
        return False
