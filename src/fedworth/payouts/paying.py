"""A policy applied to values."""

import math
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any, SupportsFloat

from fedworth.clients import Client, as_client
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike
from fedworth.payouts.doubts import Doubts, weightless
from fedworth.payouts.instalments import as_chain, check_follows, instalment
from fedworth.payouts.payout import Payout, agreed_hash
from fedworth.payouts.tariff import find_tariff, in_whole_units
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.money import Amount, as_money, in_units, to_units
from fedworth.results import Result, Sign

_LARGEST = Fraction(sys.float_info.max)  # a plain value may be any fraction
Earlier = Iterable[Payout | PathLike] | Payout | PathLike


def pay(
    values: Result | Mapping[Any, SupportsFloat],
    pot: Amount,
    policy: PolicyChoice = None,
    *,
    earlier: Earlier = (),
) -> Payout:
    """Split `pot` by value, in whole minor units that sum to it exactly, whatever the members' order.

    Args:
        values: A result, or each member's value.
        pot: The amount to split.
        policy: A Policy or its file, and by default the one that the result was valued under. With none,
            amounts are in cents and in proportion to the positive values.
        earlier: The run's earlier payouts, or their files. The last is enough. A member is then due its part
            of all the pots together, and this one fills the largest shortfalls first.

    Returns:
        Each member's amount.

    Example:
        >>> first = pay({"alice": 3, "bob": 1}, "100.00")
        >>> pay({"alice": 1, "bob": 1}, "100.00", earlier=[first]).amounts
        {'alice': Decimal('25.00'), 'bob': Decimal('75.00')}
    """
    result = values if isinstance(values, Result) else None
    policy = as_policy(policy) or (result and result.policy) or Policy()
    if chain := earlier_payouts(earlier):
        check_follows(result, policy, chain[-1])
        units = to_units(pot, policy.decimals, "The pot")
        total = as_money(units + in_units(chain[-1].total, policy.decimals), policy.decimals)
        payout = instalment(split(values, total, policy), units, chain)
    else:
        payout = split(values, pot, policy)
    if result and not result.is_first_format:
        _check_noise(result, policy)
    return payout


def earlier_payouts(earlier: Earlier) -> tuple[Payout, ...]:
    is_many = isinstance(earlier, Iterable) and not isinstance(earlier, str | Result)
    given: list[Any] = list(earlier) if is_many else [earlier]  # type: ignore[arg-type]
    if any(isinstance(each, Result) for each in given):
        raise FedworthError("`earlier` takes payouts, not results: it must know what was paid.")
    return as_chain(each if isinstance(each, Payout) else Payout.load(each) for each in given)


def _check_noise(result: Result, policy: Policy) -> None:
    noise, accepted = result.pot_noise or 0, max(float(policy.max_noise[:-1]) / 100, policy.precision or 0)
    if noise > accepted:
        raise FedworthError(
            f"Sampling noise may move {noise:.1%} of the pot, and at most {accepted:.1%} is accepted. Value "
            "again with the default estimator or a larger budget, or have the members accept it with "
            f'max_noise = "{math.ceil(100 * noise)}%" in the policy.'
        )


def split(values: Result | Mapping[Any, SupportsFloat], pot: Amount, policy: Policy) -> Payout:
    """One pot under the policy's rules, however noisy the values."""
    result = values if isinstance(values, Result) else None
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
    amounts = {member: as_money(count, policy.decimals) for member, count in paid.items()}
    return Payout(
        pot=as_money(units, policy.decimals),
        amounts=amounts,
        due=dict(amounts),
        claims={member: float(min(claim, _LARGEST)) for member, claim in claims.items()},
        ranges=ranges,
        remarks={member: " ".join(filter(None, said)) for member, said in remarks.items() if any(said)},
        policy_warning=policy.departure_from(agreed_hash(result)) if result else None,
        policy=policy,
        result=result,
    )


def moved_by(payout: Payout, values: Mapping[Client, float]) -> float:
    """The part of the pot that would go to other members if these were the result's values."""
    assert payout.result
    members = tuple(m.model_copy(update={"value": values[m.client]}) for m in payout.result.members)
    other = split(payout.result.model_copy(update={"members": members}), payout.total, payout.policy)
    unit = as_money(1, payout.policy.decimals)  # that rounding can move
    gaps = (max(abs(other.amounts[m] - due) - unit, Decimal()) for m, due in payout.due.items())
    return sum(map(other.part, gaps)) / 2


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


def _margins(result: Result) -> dict[Client, Fraction]:
    """Half of each share's interval, in units of value. What moves all values alike moves no money."""
    total = math.fsum(result.values.values())
    return {
        member.client: Fraction(total * share.margin) for member in result.members if (share := member.share)
    }
