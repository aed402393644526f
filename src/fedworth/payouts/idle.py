"""Members whose value does not rest on training of their own."""

import math
from collections.abc import Mapping

from fedworth.clients import Client
from fedworth.errors import FedworthError
from fedworth.policy import Policy
from fedworth.policy.money import as_money
from fedworth.results import Result, Sign

_ROUNDING = 1e-9  # of the gain: what floating point may leave of a value of zero


def without_training(result: Result) -> dict[Client, list[Sign]]:
    """The members who would be paid for a client that shows no training, and the evidence."""
    found = {}
    for member, signs in result.signs_by_member.items():
        grave = [sign for sign in signs if sign.no_training]
        empty = {sign.client for sign in grave if sign.kind == "no-update"}
        # Replay gives zeros and noise no credit, so such an id adds nothing to a payee who also trains.
        if result.game == "replay" and any(
            entry.member == member and entry.client not in empty for entry in result.attendance
        ):
            grave = [sign for sign in grave if sign.client not in empty]
        if grave:
            found[member] = grave
    return found


def sampling_noise(result: Result, idle: Mapping[Client, list[Sign]]) -> list[Client]:
    """Senders of zeros or noise whose value is positive by chance. Under replay it can be nothing else."""
    slack = _ROUNDING * (result.everyone - result.nobody)
    return [
        member.client
        for member in result.members
        if member.client in idle
        and all(sign.kind == "no-update" for sign in idle[member.client])
        and 0 < member.value <= (math.inf if result.game == "replay" else member.sampling + slack)
    ]


def weightless(result: Result) -> set[Client]:
    """Sampling leaves even these a value that is not quite zero."""
    counted = {entry.member for entry in result.attendance if entry.counted}
    return {entry.member for entry in result.attendance} - counted


def refuse_undecided(idle: Mapping[Client, list[Sign]], paid: Mapping[Client, int], policy: Policy) -> None:
    for member, signs in idle.items():
        others = f" The same holds for {len(idle) - 1:,} more, listed by `value`." * (len(idle) > 1)
        raise FedworthError(
            f"{member!r} would be paid {as_money(paid[member], policy.decimals):,f} without showing training "
            f"of its own: {' '.join(map(str, signs))}{others} Decide in the policy: under [rulings], write "
            f'"{member}" = "exclude" or "pay". `fedworth policy` writes one to start from.'
        )
