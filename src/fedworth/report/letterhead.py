"""Whose pages these are, whom to ask, and when they were written."""

import datetime
from dataclasses import dataclass
from typing import Self

from fedworth.errors import FedworthError, refusing
from fedworth.policy import Policy
from fedworth.policy.terms import one_line

Date = datetime.date | str | None


@dataclass(frozen=True)
class Letterhead:
    consortium: str
    contact: str
    date: str  # as in 2027-03-31

    @classmethod
    def of(
        cls,
        policy: Policy | None,
        consortium: str | None = None,
        contact: str | None = None,
        date: Date = None,
    ) -> Self:
        """What is not given comes from the policy, and the date from the clock."""
        agreed = policy or Policy()
        if agreed.consortium and consortium not in (None, agreed.consortium):
            raise FedworthError(f"The policy's consortium is {agreed.consortium!r}, not {consortium!r}.")
        with refusing(f"Write the date as year-month-day, such as 2027-03-31, not {date!r}", ValueError):
            day = datetime.datetime.fromisoformat(str(date).strip()) if date else datetime.datetime.now()
        return cls(
            one_line("consortium", consortium or agreed.consortium or ""),
            one_line("contact", contact or agreed.contact or ""),
            day.date().isoformat(),
        )
