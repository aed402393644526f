"""A run, loaded for computing."""

from functools import cached_property

import torch
from torch import Tensor

from fedworth.aggregation.check import check_aggregates
from fedworth.run import Run
from fedworth.updates.batch import ModelBatch
from fedworth.updates.recorded import RecordedUpdates
from fedworth.updates.roles import TensorRoles
from fedworth.updates.rounds import index_rounds, rows_of_global


class History:
    """The checked updates of a run, and who sent each. Games and the audit both start from it."""

    def __init__(self, run: Run, roles: TensorRoles) -> None:
        check_aggregates(run, roles.parameters)
        self.run, self.roles = run, roles
        self.clients, self.rounds = run.clients, index_rounds(run)
        self.matrix = RecordedUpdates(run, roles.parameters, roles.dtype).in_memory()
        self._buffers = (
            RecordedUpdates(run, roles.buffers, roles.dtype, differences=False).in_memory()
            if roles.buffers
            else None
        )
        self.reads_files = not self.matrix.fits or not (self._buffers or self.matrix).fits

    @cached_property
    def coordinates(self) -> Tensor:
        """A short vector for each matrix row, and last for a row of ones, with their inner products."""
        return self.matrix.coordinates()

    def initial(self, count: int, rows: int | None = None) -> Tensor:
        """The coefficients of `count` copies of the initial model."""
        coefficients = torch.zeros(count, rows or self.matrix.rows, dtype=torch.float64)
        coefficients[:, 0] = 1
        return coefficients

    def ends(self) -> ModelBatch:
        """The initial and the final model."""
        coefficients = self.initial(2)
        coefficients[1, rows_of_global(self.rounds, len(self.rounds))] = 1
        nobody_and_everyone = torch.tensor([[False], [True]]).expand(2, len(self.clients))
        return ModelBatch(self.matrix, coefficients, self.buffers(nobody_and_everyone))

    def buffers(self, coalitions: Tensor, rounds: slice = slice(None)) -> ModelBatch | None:
        """Each coalition's mean in the last round that any of its members joined.

        Sums of differences would not do: they can make a BatchNorm variance negative.
        """
        if self._buffers is None:
            return None
        coefficients = self.initial(len(coalitions))
        waiting = torch.ones(len(coalitions), 1, dtype=torch.bool)
        for index in reversed(self.rounds[rounds]):
            shares = index.shares(coalitions) * waiting
            coefficients[:, index.updates] = shares
            waiting &= ~shares.any(1, keepdim=True)
        coefficients[:, :1] = waiting
        return ModelBatch(self._buffers, coefficients)
