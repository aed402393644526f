"""One-round reconstruction, OR (Song, Tong and Wei 2019), with Alshahrani's (2023) shortcut."""

import torch
from torch import Tensor

from fedworth.games.one_model import OneModelGame
from fedworth.updates import ModelBatch
from fedworth.updates.stored import kept


class OneRound(OneModelGame):
    """The initial model plus the coalition's mean update of every round."""

    name = "or"

    def prepare(self) -> list[str]:
        self._matrix, self._rounds = self.matrix, self.history.rounds
        first = self.history.rounds[0]
        if not self.servers and all(
            index.clients.equal(first.clients) and index.weights.equal(first.weights)
            for index in self.history.rounds
        ):
            # The sum of means is then a mean of sums, as if there had been a single round.
            present = len(first.clients)
            sums = torch.zeros(2 + present, self.matrix.rows, dtype=torch.float64)
            sums[0, 0] = 1
            for index in self.history.rounds:
                sums[1, index.step] = 1
                sums[2 + torch.arange(present), index.updates] = 1
            self._matrix = kept(self.matrix.combined(sums, torch.arange(self.matrix.rows)))
            self._rounds = [first.alone()]
        return []

    def predict(self, coalitions: Tensor) -> Tensor:
        return self.tested(coalitions)

    def models(self, coalitions: Tensor) -> ModelBatch:
        buffers = self.history.buffers(coalitions)
        if self.servers:
            return self.servers.models(self.servers.walk(coalitions), buffers)
        coefficients = self.history.initial(len(coalitions), self._matrix.rows)
        for index in self._rounds:
            index.add_step(coefficients, coalitions)
        return ModelBatch(self._matrix, coefficients, buffers)
