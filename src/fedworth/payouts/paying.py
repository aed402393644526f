"""A policy applied to values."""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any, SupportsFloat

from fedworth.clients import Client, as_client
from fedworth.errors import FedworthError, refusing
from fedworth.payouts.doubts import Doubts, weightless
from fedworth.payouts.payout import Payout
from fedworth.payouts.tariff import find_tariff, in_whole_units
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.money import Amount, as_money, to_units
from fedworth.results import Result, Sign


def pay(values: Result | Mapping[Any, SupportsFloat], pot: Amount, policy: PolicyChoice = None) -> Payout:
    """Split `pot` by value, in whole minor units that sum to it exactly, whatever the members' order.

    `policy` is a Policy or its file, and by default the one that the result was valued under.
    With none, amounts are in cents and in proportion to the positive values.
    """
    result = values if isinstance(values, Result) else None
    policy = as_policy(policy) or (result and result.policy) or Policy()
    units = to_units(pot, policy.decimals, "The pot")
    worth = _worth(values, policy)
    doubts = Doubts.of(result, policy) if result else Doubts()
    rulings = _rulings(policy, worth, doubts.idle)
    remarks: dict[Client, list[str]] = {member: [] for member in worth}
    for member, ruling in rulings.items():
        remarks[member] += (
            doubts.remarks_on_paying(member) if ruling == "pay" else ["Excluded by the policy."]
        )
    zeroed = doubts.zero.keys() - rulings.keys()
    for member in zeroed:
        remarks[member].append(doubts.zero[member])
    for member in weightless(result) if result else ():
        remarks[member].append("The server gave it no weight in any round, so its value is zero.")
        zeroed.add(member)

    counted = {m: Fraction() if m in zeroed else v for m, v in worth.items() if rulings.get(m) != "exclude"}
    if worth and not counted:
        raise FedworthError("The policy excludes every member, so there is nobody to pay.")
    shift = _shift(counted, policy)
    claims = {member: max(value + shift, Fraction()) for member, value in counted.items()}
    tariff = find_tariff(list(claims.values()), units, policy)
    paid = dict.fromkeys(worth, 0) | in_whole_units(tariff, claims)
    doubts.refuse_undecided(paid, rulings, policy)

    for member, claim in claims.items():
        unbounded = tariff.base + tariff.rate * claim
        remarks[member] += [
            "A negative value counts as zero." * (counted[member] + shift < 0),
            "Raised to the floor." * (unbounded < tariff.floor),
            "Held at the cap." * (unbounded >= tariff.cap and tariff.cap < units),
        ]
    ranges = {}
    for member, margin in _margins(result).items() if result else ():
        ends = [paid[member]]
        if member in counted and member not in zeroed:
            ends += [
                round(tariff.due(max(counted[member] + shift + m, Fraction()))) for m in (-margin, margin)
            ]
        ranges[member] = (
            as_money(min(ends), policy.decimals),
            as_money(min(units, max(ends)), policy.decimals),
        )
    return Payout(
        pot=as_money(units, policy.decimals),
        amounts={member: as_money(count, policy.decimals) for member, count in paid.items()},
        ranges=ranges,
        remarks={member: " ".join(filter(None, said)) for member, said in remarks.items() if any(said)},
        policy_warning=policy.departure_from(_agreed(result)) if result else None,
        policy=policy,
        result=result,
    )


def _worth(values: Result | Mapping[Any, SupportsFloat], policy: Policy) -> dict[Client, Fraction]:
    if isinstance(values, Result):
        values.check_valued_under(policy)
        values.check_gain()
        values = values.values
    elif not isinstance(values, Mapping):
        raise FedworthError(
            f"`pay` takes a result or a {{client: value}} dict, not a {type(values).__name__}."
        )
    elif any(policy.payee(client) != client for client in values):
        raise FedworthError(
            "A roster needs a result: a payee's value is not the sum of its ids' values. "
            "Give the policy to `value`."
        )
    if not values:
        raise FedworthError("There are no members, so there is nobody to pay.")
    return {as_client(client): _exact(client, value) for client, value in values.items()}


def _exact(client: object, value: SupportsFloat) -> Fraction:
    problem = f"The value of {client!r} must be a finite number, not {value!r}"
    with refusing(problem, TypeError, ValueError, OverflowError):
        if isinstance(value, Rational):
            return Fraction(int(value.numerator), int(value.denominator))
        return Fraction(value if isinstance(value, Decimal) else float(value))


def _rulings(
    policy: Policy, members: Mapping[Client, Fraction], idle: Mapping[Client, list[Sign]]
) -> dict[Client, str]:
    known = {*map(str, members), *policy.roster.values()}
    for name in sorted(policy.rulings.keys() - known):
        cure = f"Name its payee, {policy.roster[name]!r}." if name in policy.roster else "Check the spelling."
        raise FedworthError(f"The policy has a ruling on {name!r}, which is not a member. {cure}")
    standing = {} if policy.no_training == "refuse" else dict.fromkeys(idle, policy.no_training)
    return standing | {m: policy.rulings[str(m)] for m in members if str(m) in policy.rulings}


def _shift(values: Mapping[Client, Fraction], policy: Policy) -> Fraction:
    lowest = min(values, key=lambda member: (values[member], str(member)))
    if values[lowest] < 0 and policy.negative == "refuse":
        raise FedworthError(
            f"{lowest!r} has the negative value {float(values[lowest]):.4g}, and the policy says "
            'negative = "refuse". Exclude it under [rulings], or change that term.'
        )
    return max(-values[lowest], Fraction()) if policy.negative == "shift" else Fraction()


def _agreed(result: Result) -> str | None:
    """The hash of the policy that the run holds or, failing that, the one it was valued under."""
    return result.agreed_policy or (result.policy.sha256 if result.policy else None)


def _margins(result: Result) -> dict[Client, Fraction]:
    """Half of each share's interval, in units of value. What moves all values alike moves no money."""
    total = math.fsum(result.values.values())
    return {
        member.client: Fraction(total * share.margin) for member in result.members if (share := member.share)
    }
