"""Solo runs: what a client made of the initial model by training alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedworth.run.states import State


@dataclass(frozen=True, order=True)
class Solo:
    """One checkpoint of a solo run."""

    rounds: int  # trained alone
    after_round: int  # the federation's rounds that the run held when this was added
    late: bool  # its client had taken part in a round by then, and so had seen a global model


def around(checkpoints: Sequence[Solo], rounds: int) -> tuple[Solo, ...]:
    """Of checkpoints in order, the one after `rounds` rounds, or else the nearest on each side."""
    below = [solo for solo in checkpoints if solo.rounds <= rounds][-1:]
    if rounds == (below[0].rounds if below else 0):
        return tuple(below)
    return (*below, *[solo for solo in checkpoints if solo.rounds > rounds][:1])


def between(earlier: State, later: State, fraction: float) -> State:
    """The model `fraction` of the way to `later`. Counters and masks are the later one's."""
    state = dict(later)
    for key, end in later.items():
        if end.is_floating_point():
            dtype = torch.promote_types(earlier[key].dtype, end.dtype)
            exact = torch.promote_types(dtype, torch.float32)
            state[key] = earlier[key].to(exact).lerp(end.to(exact), fraction).to(dtype)
    return state
