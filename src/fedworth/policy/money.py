"""Sums of money, counted in whole minor units."""

import re
from decimal import Decimal
from fractions import Fraction

from fedworth.errors import FedworthError

Amount = str | Decimal | int | float
# Thousands separators are left out: 1,000 and 1.000 mean different sums in different countries.
_AMOUNT = re.compile(r"\+?(?=\.?[0-9])(?P<whole>[0-9]{0,30})(\.(?P<fraction>[0-9]{0,100}))?")
_PERCENT = re.compile(r"(?P<number>[0-9]{1,3}(\.[0-9]{1,12})?)\s*%")
# The ISO 4217 currencies that are not divided into hundredths.
_UNUSUAL = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
    3: "BHD IQD JOD KWD LYD OMR TND",
    4: "CLF UYW",
}
# Release 0.2 gave these two decimals, and so a policy that leaves them unwritten is hashed with two.
ONCE_IN_HUNDREDTHS = ("CLF", "UYI", "UYW")


def usual_decimals(currency: str | None) -> int:
    return next((count for count, codes in _UNUSUAL.items() if currency in codes.split()), 2)


def to_units(amount: Amount, decimals: int, what: str, least: int = 1) -> int:
    """How many minor units `amount` is."""
    # A Decimal may hold an exponent, as in 1E+4.
    spelled_out = isinstance(amount, Decimal) and abs(amount.adjusted()) < 100
    match = _AMOUNT.fullmatch(f"{amount:f}" if spelled_out else str(amount).strip())
    whole, fraction = (match["whole"], match["fraction"] or "") if match else ("", "")
    units = int("0" + whole + fraction[:decimals].ljust(decimals, "0"))
    if not match or units < least or fraction[decimals:].strip("0"):
        raise FedworthError(
            f"{what} must be a positive amount in steps of {as_money(1, decimals):f}, such as "
            f"{as_money(2500 * 10**decimals, decimals)}, not {amount!r}. "
            "Leave out currency signs and thousands separators."
        )
    if isinstance(amount, str) and len(fraction) == 3 > decimals and 0 < len(whole.lstrip("0")) <= 3:
        raise FedworthError(
            f"{what} {amount!r} is ambiguous: the point may separate thousands. "
            f"Write {whole}{fraction} or {as_money(units, decimals)}."
        )
    return units


def as_money(units: int, decimals: int) -> Decimal:
    # Built from text, which no decimal context can round.
    return Decimal(f"{units}e-{decimals}")


def in_units(amount: Decimal, decimals: int) -> int:
    """The reverse of `as_money`."""
    return int(Fraction(amount) * 10**decimals)


def percent(text: str) -> str | None:
    """The number in `12.50 %`, spelled in one way only. None if `text` is no percentage up to 100."""
    match = _PERCENT.fullmatch(text.strip())
    if not match or Decimal(match["number"]) > 100:
        return None
    whole, _, fraction = match["number"].partition(".")
    return f"{int(whole)}.{fraction.rstrip('0')}".rstrip(".")
