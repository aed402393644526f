"""Which classes can win under some weighted mean of a few models' probabilities.

A class that every model rates below one other class never wins. Most items are left with few classes, or one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth.scoring.layout import Targets

_COMPARED_NUMBERS = 2**19  # at once, which keeps them in the cache
_GROWTH = 1.5  # from one group's number of classes to the next


class Contest(NamedTuple):
    chances: Tensor  # [models, classes that can win, items]
    classes: Tensor | None  # theirs, [classes that can win, items]. None for noes, then yeses
    targets: Targets


Settled = tuple[Tensor, Targets]  # the guesses [1, 1 or channels, items] of every mean


def class_contests(chances: Tensor, targets: Targets, only_hits: bool) -> tuple[Settled, list[Contest]]:
    """`chances` are [models, classes, items]. With `only_hits`, one wrong guess is as good as another."""
    size = max(1, _COMPARED_NUMBERS // chances.shape[:2].numel())
    # Reductions are quick only if their results lie in memory as their arguments do.
    axis = -1 if chances.stride(1) == 1 else -2
    pieces = zip(chances.split(size, -1), targets.labels.split(size, -1), strict=True)
    found = [
        _can_win(own.movedim(-2, axis), labels.movedim(-2, axis), axis, only_hits) for own, labels in pieces
    ]
    can_win = torch.cat(found, dim=-3 - axis).movedim(axis, -2)
    counts = can_win.sum(0)
    settled = (counts <= 1).nonzero().flatten()
    guesses = can_win[:, settled].max(0, keepdim=True).indices
    return (guesses[None], _picked(targets, settled)), list(_by_count(chances, targets, can_win, counts))


def _can_win(chances: Tensor, labels: Tensor, axis: int, only_hits: bool) -> Tensor:
    """Each class along `axis` is held against the label, and against the models' favourite."""

    def leads_over(classes: Tensor) -> Tensor:
        return chances - chances.gather(axis, classes.expand(len(chances), -1, -1))

    favourite, over_label = chances.sum(0).max(axis, keepdim=True).indices, leads_over(labels)
    can_win = leads_over(favourite).amax(0).minimum(over_label.amax(0)) >= 0
    if not only_hits:
        return can_win
    least_lead, rival = over_label.amin(0).max(axis, keepdim=True)
    return can_win.logical_and_(least_lead <= 0).scatter_(axis, rival, True)


def _by_count(chances: Tensor, targets: Targets, can_win: Tensor, counts: Tensor) -> Iterator[Contest]:
    fewer = 1
    while fewer < len(can_win):
        most = min(len(can_win), math.ceil(_GROWTH * fewer))
        if len(items := ((counts > fewer) & (counts <= most)).nonzero().flatten()):
            classes = can_win[:, items].byte().topk(most, dim=0).indices
            yield Contest(chances[:, classes, items], classes.to(chances), _picked(targets, items))
        fewer = most


def yes_or_no_contests(chances: Tensor, targets: Targets) -> tuple[Settled, list[Contest]]:
    """`chances` are [models, the channels' noes and then their yeses, items]."""
    no, yes = chances.chunk(2, dim=1)
    leads = yes - no
    always, never = leads.amin(0) > 0, leads.amax(0) < 0
    agreed = (always | never).all(0)
    settled, items = agreed.nonzero().flatten(), (~agreed).nonzero().flatten()
    contests = [Contest(chances.index_select(2, items), None, _picked(targets, items))] if len(items) else []
    return (always[None, :, settled].long(), _picked(targets, settled)), contests


def winners(mixed: Tensor, classes: Tensor) -> Tensor:
    """The best of `classes` for each of `mixed`, which it overwrites. A tie goes to the first class."""
    # Several times quicker than argmax.
    beyond = classes.max() + 1
    best = mixed.eq_(mixed.amax(1, keepdim=True))
    return torch.sub(beyond, best.mul_(beyond - classes).amax(1, keepdim=True))


def _picked(targets: Targets, items: Tensor) -> Targets:
    return Targets(targets.labels[:, items], targets.rows[items], targets.start)
