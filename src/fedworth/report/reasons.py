"""Why one member gets its amount. A change here needs a new statement version."""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from fedworth.clients import Client
from fedworth.payouts import Payout
from fedworth.policy.money import as_money, in_units
from fedworth.report import explanations
from fedworth.report.words import money
from fedworth.results import Member, Result
from fedworth.results.parts import figure_format

_MOST_PLACES = 4
_ALIKE = 1.15  # two parts within this factor read as about the same


class Reasons:
    """The sentences for any member of a payout. None gives another member's figures."""

    def __init__(self, result: Result, payout: Payout) -> None:
        self._result, self._payout, self.figure = result, payout, figure_format(result.members)
        self._places = {member: place for place, member in enumerate(result.values)}
        self._sizes, self._claimed = result.sizes, math.fsum(payout.claims.values())
        self._size = sum(self._sizes.values())

    @cached_property
    def _rounds(self) -> dict[Client, set[int]]:
        rounds: dict[Client, set[int]] = {}
        for entry in self._result.attendance:
            rounds.setdefault(entry.member, set()).update(entry.rounds)
        return rounds

    def standing(self, member: Member) -> str:
        """Its part of the gain, beside an equal part."""
        share, equal = member.share.value if member.share else 0, 1 / len(self._places)
        if member.value < 0:
            return "On average, groups scored worse with you than without you, so your value is below zero."
        if member.value == 0:
            return "On average, groups scored no better with you than without you."
        how = _compared(share, equal, "more than", "close to", "less than")
        return f"That is {share:.1%} of the gain, {how} an equal part, which would be {equal:.1%}."

    def effort(self, member: Member) -> str:
        """Its size and turnout, beside its value."""
        if member.client not in self._rounds or not 0 < self._size < math.inf:
            return ""
        size, attended = self._sizes[member.client] / self._size, len(self._rounds[member.client])
        total, share = self._result.rounds or attended, member.share.value if member.share else 0
        how = _compared(
            share,
            size,
            "Your data added more than its size would suggest.",
            "Your value is about in line with your size.",
            "Your work added less than your size would suggest.",
        )
        rounds = "every round of training" if attended == total else f"{attended:,} of {total:,} rounds"
        turnout = f", and took part in {rounds}" * bool(total)
        return f"You brought {size:.1%} of the data, as reported{turnout}. {how}"

    def alone(self, member: Member) -> str:
        """Its score alone and with the others."""
        result, bit = self._result, 1 << self._places[member.client]
        together, said = explanations.score(result, result.everyone), []
        alone = member.alone if result.game else result.utilities.get(f"{bit:x}")
        if alone is None:
            said.append("The record holds no usable model trained on your data alone.")
            if (guess := result.utilities.get(f"{bit:x}")) is not None and not result.alone:
                said.append(
                    f"A rough estimate of its score is {explanations.score(result, guess)}, against "
                    f"{together} with the others."
                )
        else:
            change, score = result.everyone - alone, explanations.score(result, alone)
            said.append(
                f"Alone, you reached {'about ' * member.alone_is_estimate}{score}. "
                f"With the others you reached {together}, so you {'gained' if change >= 0 else 'lost'} "
                f"{self.figure(abs(change))} by joining."
            )
        without = result.utilities.get(f"{(1 << len(self._places)) - 1 - bit:x}")
        if without is not None and len(self._places) > 2:  # with two, it is the other's own score
            said.append(f"Without you, the others would reach about {explanations.score(result, without)}.")
        return " ".join(said)

    def places(self, member: Member) -> list[tuple[str, str]]:
        """Where it helped most and hurt most, each as a heading and a list."""
        policy, found = self._payout.policy, []
        splits: list[Mapping[str, float]] = [
            {explanations.class_name(policy, number): part for number, part in member.by_class.items()},
            {f"the test cases at {site}": part for site, part in member.by_site.items()},
            {f"round {number}": part for number, part in member.by_round.items()},
        ]
        for parts in filter(None, splits):
            for heading, sign in (("Helped most on", 1), ("Hurt on", -1)):
                shown = [n for n in parts if sign * parts[n] > 0 and self.figure(parts[n]) != self.figure(0)]
                shown.sort(key=lambda name: -abs(parts[name]))
                listed = ", ".join(f"{name} ({self.figure(parts[name])})" for name in shown[:_MOST_PLACES])
                more = f", and {len(shown) - _MOST_PLACES:,} more" * (len(shown) > _MOST_PLACES)
                found.append((heading, listed + more or "none"))
        return found

    def arithmetic(self, member: Member) -> list[tuple[str, str]]:
        """Lines that add up to what it is due of all the pots."""
        payout, policy = self._payout, self._payout.policy
        pot, due = (in_units(sum_, policy.decimals) for sum_ in (payout.total, payout.due[member.client]))

        def shown(units: Fraction | int) -> str:
            return money(as_money(round(units), policy.decimals))

        if member.client not in payout.claims:
            return [("You are excluded under the policy, whatever your value", shown(0))]
        shared = Fraction(Decimal(policy.equal_part[:-1])) / 100 * pot
        equal, claim = round(shared / len(payout.claims)), payout.claims[member.client]
        part = Fraction(claim) / Fraction(self._claimed) if claim else Fraction()
        by_value = round(part * (pot - shared))
        if abs(due - equal - by_value) <= 2:  # only rounding
            equal, by_value = (equal, due - equal) if claim and due >= equal else (due, 0)
        lines = [(f"Shared equally: {shown(shared)} among {len(payout.claims):,} members", shown(equal))]
        counted = "your value" if claim == member.value else "your value counts as"
        by_value_line = (
            f"By value: {counted} {self.figure(claim)} out of {self.figure(self._claimed)} for all who are "
            f"paid, which is {float(part):.2%} of {shown(pot - shared)}"
        )
        lines = [*lines * bool(shared), (by_value_line, shown(by_value))]
        if rest := due - equal - by_value:
            lines.append(
                ("Moved between members by the policy's floor or cap", "+" * (rest > 0) + shown(rest))
            )
        return lines


def _compared(part: float, other: float, more: str, alike: str, less: str) -> str:
    return more if part > _ALIKE * other else less if _ALIKE * part < other else alike
