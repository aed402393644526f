"""What the warning signs do to a payout: whose value counts as zero, and who needs a ruling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.policy import Policy
from fedworth.policy.money import as_money
from fedworth.results import Result, Sign

_TELLING = 0.1  # of the federation's gain: a solo model that gains more is not noise
_TRIFLE = 10  # one in this many of an equal share
_UNCHANGED = "It sent the model back unchanged in every round, so its value counts as zero."


@dataclass
class Doubts:
    """By member. Plain values have none."""

    idle: dict[Client, list[Sign]] = field(default_factory=dict)  # signs that it shows no training
    solo: dict[Client, list[Sign]] = field(default_factory=dict)  # and that its solo run cannot be trusted
    zero: dict[Client, str] = field(default_factory=dict)  # why its value counts as zero, without a ruling
    caveats: dict[Client, str] = field(default_factory=dict)  # what a ruling to pay it cannot change
    has_solos: bool = False

    @classmethod
    def of(cls, result: Result, policy: Policy) -> Self:
        doubts, gain = cls(has_solos=bool(result.alone)), result.everyone - result.nobody
        for member, signs in result.signs_by_member.items():
            accepted = "solo-late" if policy.late_solo == "accept" else None
            if solo := [sign for sign in signs if sign.is_about_solo and sign.kind != accepted]:
                doubts.solo[member] = solo
            # Noise can hide training from the audit, but it cannot score well.
            scores = result.alone.get(member, -math.inf) > result.nobody + _TELLING * gain
            idle = [sign for sign in signs if sign.no_training and not (sign.noisy_solo and scores)]
            unchanged = {sign.client for sign in idle if sign.unchanged}
            if unchanged == {e.client for e in result.attendance if e.member == member and e.counted}:
                doubts.zero |= {member: _UNCHANGED} if unchanged else {}
            else:  # such an id adds nothing to a payee who has others
                idle = [sign for sign in idle if not sign.unchanged]
            if any(sign.kind == "no-update" and not sign.unchanged for sign in idle):
                idle = doubts._as_before_solo_runs(result, member, idle)
            if idle:
                doubts.idle[member] = idle
        return doubts

    def _as_before_solo_runs(self, result: Result, member: Client, idle: list[Sign]) -> list[Sign]:
        """Up to 0.2.0 one sign stood for zeros and noise, and replay gave neither a value.

        The statements of such results must still verify, so these amounts and remarks never change.
        """
        empty, replayed = {sign.client for sign in idle if sign.kind == "no-update"}, result.game == "replay"
        if replayed and any(e.member == member and e.client not in empty for e in result.attendance):
            return [sign for sign in idle if sign.client not in empty]
        if replayed:
            self.caveats[member] = (
                "But replay gives zeros and noise no value, which a ruling does not change."
            )
        own = next(each for each in result.members if each.client == member)
        most = math.inf if replayed else own.sampling + 1e-9 * (result.everyone - result.nobody)
        if all(sign.kind == "no-update" for sign in idle) and 0 < own.value <= most:
            self.zero[member] = (
                "It sent only zeros or noise, and its value is within sampling error of zero, so it counts "
                "as zero."
            )
        return idle

    def remarks_on_paying(self, member: Client) -> list[str]:
        """For a member that the policy says to pay."""
        return [
            "It shows no training of its own, and the policy says to pay it." * (member in self.idle),
            self.caveats.get(member, ""),
            "Its solo run has a warning sign, and the policy says to pay it." * (member in self.solo),
        ]

    def refuse_undecided(
        self, paid: Mapping[Client, int], rulings: Mapping[Client, str], policy: Policy
    ) -> None:
        """`rulings` are those by name, and those that `no_training` gives."""
        undecided, trifle = {}, sum(paid.values()) // (_TRIFLE * len(paid))
        for member, units in paid.items():
            signs = [
                sign
                for sign in ([] if member in rulings else self.idle.get(member, []))
                # One that may be honest gets no 0 before someone has looked, unless a solo run measured it.
                if (units > trifle if sign.noisy_solo else units or sign.kind == "unproven")
            ]
            if str(member) not in policy.rulings and rulings.get(member) != "exclude":
                signs = signs + self.solo.get(member, [])
            if signs:
                undecided[member] = signs
        for member, signs in undecided.items():
            kinds = {sign.kind for sign in signs}
            why = (
                "without showing training of its own"
                if signs[0].no_training
                else "but its solo run is in doubt"
            )
            sentences = [
                f"{member!r} would be paid {as_money(paid[member], policy.decimals):,f} {why}:",
                *map(str, signs),
                f"{len(undecided) - 1:,} more, listed by `value`, also need a ruling." * (len(undecided) > 1),
                f'Decide in the policy: under [rulings], write "{member}" = "exclude" or "pay".',
                "`fedworth policy` writes one to start from.",
                "Or add every member's solo run, which can show training, and value the run again."
                * ("unproven" in kinds and not self.has_solos),
                "Or add its solo run, and value the run again." * ("solo-missing" in kinds),
                'To accept all late solo runs, set late_solo = "accept".' * ("solo-late" in kinds),
            ]
            raise FedworthError(" ".join(filter(None, sentences)))


def weightless(result: Result) -> set[Client]:
    """Sampling leaves even these a value that is not quite zero."""
    counted = {entry.member for entry in result.attendance if entry.counted}
    return {entry.member for entry in result.attendance} - counted
