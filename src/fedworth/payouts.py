"""Splitting a pot of money by value."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any, SupportsFloat

from fedworth.clients import Client, as_client, in_order
from fedworth.errors import FedworthError, refusing
from fedworth.results import Result

Amount = str | Decimal | int | float
# Thousands separators are left out: 1,000 and 1.000 mean different sums in different countries.
_AMOUNT = re.compile(r"\+?(?P<units>[0-9]{0,30})(\.(?P<cents>[0-9]{0,2})(?P<zeros>0*))?")


@dataclass(frozen=True)
class Payout:
    pot: Decimal
    amounts: dict[Client, Decimal]


def pay(values: Result | Mapping[Any, SupportsFloat], pot: Amount) -> Payout:
    """Split `pot` in proportion to the positive values, in whole cents that sum to it exactly.

    Everyone's exact due is rounded down, and the cents left over go to the largest remainders.
    Equal remainders go by name, so the order of the members changes nothing.
    """
    pot_cents = to_cents(pot)
    if isinstance(values, Result):
        values.check_gain()
        values = values.values
    if not isinstance(values, Mapping):
        raise FedworthError(
            f"`pay` takes a result or a {{client: value}} dict, not a {type(values).__name__}."
        )
    claims = {as_client(client): max(_exact(client, value), Fraction()) for client, value in values.items()}
    total = sum(claims.values())
    if not total:
        raise FedworthError("No member has a positive value, so there is nobody to pay.")

    due = {client: claim * pot_cents / total for client, claim in claims.items()}
    cents = {client: math.floor(amount) for client, amount in due.items()}
    by_remainder = sorted(in_order(due), key=lambda client: cents[client] - due[client])
    for client in by_remainder[: pot_cents - sum(cents.values())]:
        cents[client] += 1
    return Payout(_money(pot_cents), {client: _money(count) for client, count in cents.items()})


def to_cents(pot: Amount) -> int:
    # A Decimal may hold an exponent, as in 1E+4.
    spelled_out = isinstance(pot, Decimal) and abs(pot.adjusted()) < 100
    match = _AMOUNT.fullmatch(f"{pot:f}" if spelled_out else str(pot).strip())
    cents = int(match["units"] + (match["cents"] or "").ljust(2, "0")) if match else 0
    if not match or not cents:
        raise FedworthError(
            f"The pot must be a positive amount in whole cents, such as 10000 or 2500.50, not {pot!r}. "
            "Leave out currency signs and thousands separators."
        )
    if isinstance(pot, str) and match["zeros"] == "0" and len(match["units"]) <= 3:
        raise FedworthError(
            f"The pot {pot!r} is ambiguous: the point may separate thousands. "
            f"Write {cents * 10} or {_money(cents)}."
        )
    return cents


def _exact(client: object, value: SupportsFloat) -> Fraction:
    problem = f"The value of {client!r} must be a finite number, not {value!r}"
    with refusing(problem, TypeError, ValueError, OverflowError):
        if isinstance(value, Rational):
            return Fraction(int(value.numerator), int(value.denominator))
        return Fraction(value if isinstance(value, Decimal) else float(value))


def _money(cents: int) -> Decimal:
    # Built from text, which no decimal context can round.
    return Decimal(f"{cents}e-2")
