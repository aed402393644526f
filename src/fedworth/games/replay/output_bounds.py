"""How far a coalition's members could have moved each of the model's outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedworth.updates import Bounds, ModelBatch, UpdateMatrix
from fedworth.updates.rounds import RoundIndex

# Alone, a member makes larger changes than it did among the others. From 4 to 32, values barely differ.
SLACK = 8
OPENING = 2  # a coalition's first rounds, in which the recorded updates are close to what it would have sent


class OutputBounds:
    """Bounds on the output layer, whose updates are `matrix`.

    Replay pulls a coalition towards global models, and those know what outsiders taught them.
    But a member who lacks a class only ever lowers its weights, so it cannot have raised them.
    `gain` is how far the server steps for each unit of the mean update.
    """

    def __init__(
        self, rounds: list[RoundIndex], matrix: UpdateMatrix, axes: Mapping[str, int], gain: float
    ) -> None:
        self._rounds, self._matrix, self._gain = rounds, matrix, gain
        self._axes, self._changes = axes, _largest_changes(matrix, axes)

    def bounds(self, coalitions: Tensor) -> Bounds:
        """They are worked out on the device that holds `coalitions`."""
        count, changes = len(coalitions), self._changes.to(coalitions.device)
        centre, reach = (
            changes.new_zeros(count, self._matrix.rows),
            changes.new_zeros(2, count, changes.shape[2]),
        )
        centre[:, 0], joined, retraced = 1, changes.new_zeros(count, 1), coalitions.new_ones(count)
        for index in self._rounds:
            shares = self._gain * index.shares(coalitions).to(centre)
            centre[:, index.updates] = shares * (joined < OPENING)
            reach += SLACK * shares @ changes[:, index.updates]
            joined += shares.any(1, keepdim=True)
            retraced &= index.complete(coalitions)
        # A coalition that retraced the run took nothing from outsiders.
        down, up = reach.masked_fill_(retraced[:, None], torch.inf).cpu()
        return Bounds(ModelBatch(self._matrix, centre.cpu()), down, up, self._axes)


def _largest_changes(matrix: UpdateMatrix, axes: Mapping[str, int]) -> Tensor:
    """[2, rows of the matrix, outputs]: the largest fall and rise among an output's weights, or 0."""
    outputs = next(shape[axes[key]] for key, shape in matrix.shapes.items())
    changes = torch.zeros(2, matrix.rows, outputs, dtype=matrix.dtype)
    for key, columns, vectors in matrix.blocks(list(matrix.shapes)):
        size = matrix.shapes[key].numel()
        places = torch.arange(*columns.indices(size))
        owners = (places % outputs if axes[key] else places // (size // outputs)).expand_as(vectors)
        changes[0].scatter_reduce_(1, owners, -vectors, "amax")
        changes[1].scatter_reduce_(1, owners, vectors, "amax")
    return changes
