"""Paying a run that goes on. Each member has an account, and no money is taken back."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.payouts.payout import Payout
from fedworth.payouts.tariff import Tariff, in_whole_units
from fedworth.policy import Policy
from fedworth.policy.money import as_money, in_units
from fedworth.results import Result

_AHEAD = "Earlier instalments paid it more than it is now due. Nothing is taken back."
_READMITTED = "The last instalment excluded it, and this one does not."


def as_chain(earlier: Iterable[Payout]) -> tuple[Payout, ...]:
    """All instalments so far, in order. The latest of those given brings the others with it."""
    if not (given := list(earlier)):
        return ()
    last = max(given, key=lambda payout: len(payout.earlier))
    chain = (*last.earlier, last)
    places = {len(payout.earlier) for payout in given if chain[len(payout.earlier)] == payout}
    if len(places) < len(given):
        raise FedworthError(
            "The earlier payouts do not follow one another: one is listed twice, or was made without those "
            "before it. Give only the last one that was paid, which holds the rest."
        )
    return chain


def check_follows(result: Result | None, policy: Policy, last: Payout) -> None:
    """Refuse unless the run, the currency and the policy are those of the last instalment."""
    if (policy.currency, policy.decimals) != (last.policy.currency, last.policy.decimals):
        now, then = (
            f"{p.currency or 'no currency'} with {p.decimals} decimals" for p in (policy, last.policy)
        )
        raise FedworthError(f"This pot is in {now}, and the earlier one was in {then}. Use one currency.")
    now_terms, terms = (dict(each.without_rulings()) for each in (policy, last.policy))
    if changed := [term for term in terms if terms[term] != now_terms[term]]:
        raise FedworthError(
            f"The earlier payout was made under another policy: its `{changed[0]}` is {terms[changed[0]]}, "
            f"not {now_terms[changed[0]]}. Only rulings may change between instalments."
        )
    before, rounds = (last.result.run, last.result.rounds) if last.result else (None, None)
    if before == (result.run if result else None):
        return
    if result and last.result and result.evaluator == last.result.evaluator == "predictions":
        if result.test_sha256 == last.result.test_sha256:  # they show no run, so the test set must do
            return
    elif result and last.result and before and rounds:
        # Release 0.2.0 kept no lineage, but its runs had no solo models, so the fingerprint serves.
        then_hashes, now_hashes = last.result.lineage or (before[:32],), result.lineage
        if now_hashes[rounds - 1 : rounds] == then_hashes[-1:]:
            return
        if now_hashes and then_hashes[: len(now_hashes)] == now_hashes:
            raise FedworthError(
                f"The earlier payout already covers {rounds:,} rounds, and this result only "
                f"{result.rounds:,}. Value at least as many."
            )
    raise FedworthError("The earlier payout is of another run. Instalments pay one run, as it goes on.")


def instalment(whole: Payout, pot: int, chain: tuple[Payout, ...]) -> Payout:
    """The new `pot`, in minor units. `whole` splits the sum of all pots, which gives each member's due."""
    decimals = whole.policy.decimals

    def paid_before(member: Client) -> int:
        return sum(in_units(payout.amounts.get(member, Decimal()), decimals) for payout in chain)

    owed = {member: in_units(due, decimals) - paid_before(member) for member, due in whole.amounts.items()}
    paid = _level({member: max(0, units) for member, units in owed.items()}, pot)
    remarks = {}
    for member in paid:
        readmitted = member in whole.claims and member in chain[-1].amounts.keys() - chain[-1].claims.keys()
        said = [whole.remarks.get(member), _AHEAD * (owed[member] < 0), _READMITTED * readmitted]
        remarks[member] = " ".join(filter(None, said))

    def at(member: Client, due: Decimal) -> Decimal:
        """What this instalment would have been at another due, had all else stayed."""
        more = in_units(due, decimals) - in_units(whole.amounts[member], decimals)
        units = owed[member] + more - max(left, 0) if more else paid[member]
        units = max(units, paid[member]) if more > 0 else min(units, paid[member])
        return as_money(min(pot, max(0, units)), decimals)

    left = max(owed[member] - paid[member] for member in paid)
    return replace(
        whole,
        pot=as_money(pot, decimals),
        amounts={member: as_money(units, decimals) for member, units in paid.items()},
        ranges={member: (at(member, low), at(member, high)) for member, (low, high) in whole.ranges.items()},
        remarks={member: said for member, said in remarks.items() if said},
        earlier=chain,
    )


def _level(shortfalls: Mapping[Client, int], pot: int) -> dict[Client, int]:
    """Bring the largest shortfalls down to one level, as low as the pot allows. They sum to it at least."""
    largest, total, level = sorted(shortfalls.values(), reverse=True), 0, Fraction()
    for count, (shortfall, following) in enumerate(zip(largest, [*largest[1:], 0], strict=True), 1):
        total += shortfall
        if (level := Fraction(total - pot, count)) >= following:
            break
    claims = {member: Fraction(shortfall) for member, shortfall in shortfalls.items()}
    return in_whole_units(Tariff(-level, Fraction(1), 0, pot), claims)
