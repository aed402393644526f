"""One-round reconstruction, OR (Song, Tong and Wei 2019), with Alshahrani's (2023) shortcut."""

import torch
from torch import Tensor

from fedworth.games.recorded import RecordedGame
from fedworth.mixtures import Mixtures


class OneRound(RecordedGame):
    """The initial model plus the coalition's mean update of every round."""

    name = "or"

    def prepare(self) -> list[str]:
        self._span, self._turns = self.span, self.turns
        first = self.turns[0]
        if not self.servers and all(
            turn.clients.equal(first.clients) and turn.weights.equal(first.weights) for turn in self.turns
        ):
            # The sum of means is then a mean of sums, as if there had been a single round.
            present = len(first.clients)
            sums = torch.zeros(2 + present, self.span.rows, dtype=torch.float64)
            sums[0, 0] = 1
            for turn in self.turns:
                sums[1, turn.step] = 1
                sums[2 + torch.arange(present), turn.updates] = 1
            self._span = self.span.combined(sums)
            self._turns = [first.alone()]
        return []

    def utilities(self, members: Tensor) -> Tensor:
        if self.servers:
            ends = self.servers.walk(members, self.servers.recorded_mean)
            return self.evaluator.scores(self.displaced(ends, self.buffers(members)))
        coefficients = self.start(len(members), self._span.rows)
        for turn in self._turns:
            turn.add_step(coefficients, members)
        return self.evaluator.scores(Mixtures(self._span, coefficients, self.buffers(members)))
