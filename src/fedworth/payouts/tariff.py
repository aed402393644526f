"""From claims to whole minor units that sum to the pot. All arithmetic is exact."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from fedworth.clients import Client, in_order
from fedworth.errors import FedworthError
from fedworth.policy import Policy
from fedworth.policy.money import as_money, to_units


@dataclass(frozen=True)
class Tariff:
    """A member is due `base` + `rate` × its claim, held between the floor and the cap."""

    base: Fraction
    rate: Fraction
    floor: int
    cap: int

    def due(self, claim: Fraction) -> Fraction:
        return min(Fraction(self.cap), max(Fraction(self.floor), self.base + self.rate * claim))


def find_tariff(claims: list[Fraction], pot: int, policy: Policy) -> Tariff:
    """The lowest rate at which the dues sum to the pot. No claim is negative."""

    def money(units: Fraction | int) -> str:
        return f"{as_money(round(units), policy.decimals):,f}"

    def units(limit: str) -> Fraction:
        if limit.endswith("%"):
            return Fraction(limit[:-1]) / 100 * pot
        return Fraction(to_units(limit, policy.decimals, "A limit"))

    # Percentages are rounded outwards, so that four members capped at 25% can share any pot.
    count, floor, cap = len(claims), math.floor(units(policy.floor)), math.ceil(units(policy.cap))
    flat = Tariff(units(policy.equal_part) / count, Fraction(), floor, cap)
    problem = f"The policy cannot split {money(pot)}:"
    if count * floor > pot:
        raise FedworthError(
            f"{problem} its floor of {policy.floor} for each of {count:,} members takes "
            f"{money(count * floor)}. Lower the floor, or raise the pot."
        )
    if count * cap < pot:
        raise FedworthError(
            f"{problem} its cap of {policy.cap} for each of {count:,} members lets only "
            f"{money(count * cap)} be paid. Raise the cap, or lower the pot."
        )

    def total(rate: Fraction) -> Fraction:
        return sum(map(replace(flat, rate=rate).due, claims), Fraction())

    # The total is linear between the rates at which someone leaves the floor or meets the cap.
    bends = {(limit - flat.base) / claim for claim in claims if claim for limit in (floor, cap)}
    rates = [Fraction(), *sorted(rate for rate in bends if rate > 0)]
    place = bisect_left(rates, Fraction(pot), key=total)
    if place == len(rates):
        if not any(claims):
            raise FedworthError("No member has a positive value, so there is nobody to pay.")
        raise FedworthError(
            f"{problem} with all {sum(map(bool, claims)):,} members of positive value at its cap of "
            f"{policy.cap}, {money(pot - total(rates[-1]))} is left. Raise the cap, the floor or equal_part."
        )
    if place == 0:
        return flat
    low, high = rates[place - 1 : place + 1]
    return replace(flat, rate=low + (high - low) * (pot - total(low)) / (total(high) - total(low)))


def in_whole_units(tariff: Tariff, claims: Mapping[Client, Fraction]) -> dict[Client, int]:
    """Round down, and give what is left to the largest remainders. Ties go by claim, then by name."""
    due = {member: tariff.due(claim) for member, claim in claims.items()}
    units = {member: math.floor(amount) for member, amount in due.items()}
    by_remainder = sorted(in_order(due), key=lambda member: (units[member] - due[member], -claims[member]))
    for member in by_remainder[: int(sum(due.values())) - sum(units.values())]:
        units[member] += 1
    return units
