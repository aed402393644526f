"""What the games share that give each coalition a single model."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fedworth.estimators.game import Windows
from fedworth.games.model_game import Sampler
from fedworth.games.recorded import RecordedGame
from fedworth.updates import ModelBatch

_SAMPLED_PART = 1 / 32  # of the test rows, about


class OneModelGame(RecordedGame):
    _windows: Windows | None = None

    @abstractmethod
    def models(self, coalitions: Tensor) -> ModelBatch:
        pass

    def tested(self, coalitions: Tensor) -> Tensor:
        """The scores of the coalitions' models."""
        if not (self._windows and self.sampler):
            return torch.cat([self.scorer.scores(self.models(group)) for group in self._groups(coalitions)])
        # A client alone is a reference, and has been scored on all rows.
        scores, several = self.sampler.references[coalitions.byte().argmax(1)], coalitions.sum(1) > 1
        if several.any():
            found = []
            for group in self._groups(coalitions[several]):
                draws, lengths = map(torch.from_numpy, self._windows(group.numpy()))
                found.append(self.sampler.scores(self.models(group), draws, lengths))
            scores[several] = torch.cat(found)
        return scores

    def tested_alone(self) -> Tensor:
        """`tested` for each client alone. If rows are sampled later, these models need not run again."""
        return self.sampler.references if self.divisible and self.sampler else self.tested(self._singles)

    @cached_property
    def sampler(self) -> Sampler | None:
        # A client without weight is worth exactly 0, and would get the noise of other rows.
        if not self.weights.all():
            return None
        return self.scorer.sampler(map(self.models, self._groups(self._singles)), len(self.clients))

    def sample_rows(self) -> int:
        return self.sampler.rows if self.sampler else 0

    def sampled(self, windows: Windows) -> Self:
        assert self.sampler
        game = copy.copy(self)
        game._windows, game.jump = windows, self.sampler.jump
        game.batch = self.batch_for(self.cost * _SAMPLED_PART)
        return game

    @property
    def _singles(self) -> Tensor:
        return torch.eye(len(self.clients), dtype=torch.bool)

    def _groups(self, coalitions: Tensor) -> Sequence[Tensor]:
        return self.servers.groups(coalitions) if self.servers else [coalitions]
