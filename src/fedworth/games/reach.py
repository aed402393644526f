"""How far a coalition's members could have moved each of the model's outputs."""

import torch
from torch import Tensor

from fedworth.games.history import Turn
from fedworth.mixtures import Bounds, Mixtures, Span

# Alone, a member makes larger changes than it did among the others. From 4 to 32, values barely differ.
SLACK = 8
OPENING = 2  # a coalition's first rounds, in which the recorded updates are close to what it would have sent


class Reach:
    """Bounds on the output layer, of which `span` is the run.

    Replay pulls a coalition towards global models, and those know what outsiders taught them.
    But a member who lacks a class only ever lowers its weights, so it cannot have raised them.
    `gain` is how far the server steps for each unit of the mean update.
    """

    def __init__(self, turns: list[Turn], span: Span, trained: Tensor, gain: float) -> None:
        self._turns, self._span, self._trained, self._gain = turns, span, trained, gain
        self._changes = _largest_changes(span)

    def bounds(self, members: Tensor) -> Bounds:
        centre = self._changes.new_zeros(len(members), self._span.rows)
        centre[:, 0], joined = 1, torch.zeros(len(members), 1)
        reach = self._changes.new_zeros(2, len(members), self._changes.shape[2])
        retraced, pulled = torch.ones(len(members), dtype=torch.bool), members[:, self._trained].any(1)
        for turn in self._turns:
            shares, trained = self._gain * turn.shares(members).to(centre), self._trained[turn.clients]
            # What may be noise counts as it was sent, and widens nothing.
            centre[:, turn.updates] = shares * ((joined < OPENING) | ~trained)
            reach += (SLACK * shares * trained) @ self._changes[:, turn.updates]
            joined += shares.any(1, keepdim=True)
            retraced &= turn.complete(members)
        # Where nothing was pulled, nothing of the outsiders' came in.
        down, up = reach.masked_fill_((retraced | ~pulled)[:, None], torch.inf)
        return Bounds(Mixtures(self._span, centre), down, up)


def _largest_changes(span: Span) -> Tensor:
    """[2, rows of the span, outputs]: the largest fall and rise among an output's weights, or 0."""
    outputs = next(iter(span.shapes.values()))[0]
    changes = torch.zeros(2, span.rows, outputs, dtype=span.dtype)
    for key, columns, vectors in span.blocks(list(span.shapes)):
        size = span.shapes[key].numel()
        owners = (torch.arange(*columns.indices(size)) // (size // outputs)).expand_as(vectors)
        changes[0].scatter_reduce_(1, owners, -vectors, "amax")
        changes[1].scatter_reduce_(1, owners, vectors, "amax")
    return changes
