"""A run, loaded for computing."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fedworth.aggregation.check import check_aggregates
from fedworth.run import Run
from fedworth.updates.batch import ModelBatch
from fedworth.updates.matrix import UpdateMatrix
from fedworth.updates.recorded import RecordedUpdates
from fedworth.updates.roles import TensorRoles
from fedworth.updates.rounds import index_rounds, rows_of_global


class History:
    """The checked updates of a run, and who sent each. Games and the audit both start from it."""

    def __init__(self, run: Run, roles: TensorRoles) -> None:
        check_aggregates(run, roles.parameters)
        # What the server left alone, no coalition's server would have changed.
        roles = replace(roles, buffers=_changed_by_server(run, roles.buffers))
        self.run, self.roles = run, roles
        self.clients, self.rounds = run.clients, index_rounds(run)
        self._recorded = RecordedUpdates(run, roles.parameters, roles.dtype)
        self.matrix, self._round_matrices = self._recorded.in_memory(), dict[int, UpdateMatrix]()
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

    def round_matrix(self, round_: int) -> UpdateMatrix:
        """The global model before a round, the server's step, and the updates."""
        if round_ not in self._round_matrices:
            matrix = self._recorded.of_round(self.rounds[round_])
            self._round_matrices[round_] = matrix.loaded() if self.matrix.fits else matrix
        return self._round_matrices[round_]

    def initial(self, count: int, rows: int | None = None) -> Tensor:
        """The coefficients of `count` copies of the initial model."""
        coefficients = torch.zeros(count, rows or self.matrix.rows, dtype=torch.float64)
        coefficients[:, 0] = 1
        return coefficients

    def ends(self) -> ModelBatch:
        """The initial and the final model."""
        coefficients = self.initial(2)
        coefficients[1, rows_of_global(self.rounds, len(self.rounds))] = 1
        latest = torch.zeros_like(coefficients)
        latest[[0, 1], [0, self.rounds[-1].step]] = 1
        return ModelBatch(
            self.matrix, coefficients, ModelBatch(self._buffers, latest) if self._buffers else None
        )

    def buffers(self, coalitions: Tensor, rounds: slice = slice(None)) -> ModelBatch | None:
        """Each coalition's mean in the last round that any of its members joined, or the server's if all did.

        Sums of differences would not do: they can make a BatchNorm variance negative.
        """
        if self._buffers is None:
            return None
        coefficients = self.initial(len(coalitions))
        waiting = torch.ones(len(coalitions), 1, dtype=torch.bool)
        for index in reversed(self.rounds[rounds]):
            shares = index.shares(coalitions) * waiting
            complete = index.complete(coalitions)[:, None] & waiting
            coefficients[:, index.updates] = shares * ~complete
            coefficients[:, index.step] = complete[:, 0]
            waiting &= ~shares.any(1, keepdim=True)
        coefficients[:, :1] = waiting
        return ModelBatch(self._buffers, coefficients)


def _changed_by_server(run: Run, keys: list[str]) -> list[str]:
    changed = {step.key for step in run.steps(keys) if not torch.equal(step.before, step.after)}
    return [key for key in keys if key in changed]
