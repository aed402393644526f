"""Multi-round reconstruction, MR (Song, Tong and Wei 2019), and GTG's game (Liu et al. 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedworth.games.recorded import RecordedGame
from fedworth.updates import ModelBatch, UpdateMatrix
from fedworth.updates.rounds import rows_of_global


class MultiRound(RecordedGame):
    """U(nobody) + Σ over rounds of [U(P + the coalition's mean update) − U(P)], P being the global model."""

    name = "mr"
    least_change = -1.0  # a round counts if it moved the score by more than this

    def prepare(self) -> list[str]:
        self._matrices: dict[int, UpdateMatrix] = {}
        everyone = torch.ones(1, len(self.clients), dtype=torch.bool)
        after = [self._round_scores(round_, everyone) for round_ in range(len(self.history.rounds))]
        self._before = torch.cat([self.initial[None], *after])
        self._counted = (self._before[:, 0].diff().abs() > self.least_change).nonzero().flatten().tolist()
        self.rounds = tuple(self.history.rounds[round_].number for round_ in self._counted)
        self.models_per_coalition = max(1, len(self.rounds))
        if len(self.rounds) == len(self.history.rounds):
            return []
        skipped = len(self.history.rounds) - len(self.rounds)
        return [f"Rounds that moved the score by {self.least_change:g} or less do not count: {skipped} here."]

    def utilities(self, coalitions: Tensor) -> Tensor:
        return self.predict(coalitions)  # everyone's too, which is split by round

    def predict(self, coalitions: Tensor) -> Tensor:
        total, by_round = self._before[:1].repeat(len(coalitions), 1), []
        for gains in self._gains(coalitions):
            total += gains
            by_round.append(gains[:, :1].clone())
        return torch.cat([total, *by_round], dim=1)

    def _gains(self, coalitions: Tensor) -> Iterator[Tensor]:
        for round_ in self._counted:
            index = self.history.rounds[round_]
            # Coalitions with the same members present have the same model.
            present = coalitions.new_zeros(coalitions.shape).index_fill_(1, index.clients, True)
            distinct, places = (coalitions & present).unique(dim=0, return_inverse=True)
            scores = self._before[round_ + index.complete(distinct).long()]
            partial = distinct.any(1) & ~index.complete(distinct)
            if partial.any():
                scores[partial] = self._round_scores(round_, distinct[partial])
            yield (scores - self._before[round_])[places]

    def _round_scores(self, round_: int, coalitions: Tensor) -> Tensor:
        index, buffers = (
            self.history.rounds[round_],
            self.history.buffers(coalitions, slice(round_, round_ + 1)),
        )
        if self.servers:
            return self.scorer.scores(self.displaced(self.servers.one_round(round_, coalitions), buffers))
        coefficients = index.alone().add_step(
            self.history.initial(len(coalitions), 2 + len(index.clients)), coalitions
        )
        return self.scorer.scores(ModelBatch(self._round_matrix(round_), coefficients, buffers))

    def _round_matrix(self, round_: int) -> UpdateMatrix:
        """The global model before the round, the server's step, and the updates."""
        if round_ in self._matrices:
            return self._matrices[round_]
        index = self.history.rounds[round_]
        rows = torch.zeros(2 + len(index.clients), self.matrix.rows)
        rows[0, rows_of_global(self.history.rounds, round_)] = 1
        rows[torch.arange(1, len(rows)), [index.step, *index.updates.tolist()]] = 1
        matrix = self.matrix.combined(rows)
        if self.matrix.fits:
            self._matrices[round_] = matrix
        return matrix


class Gtg(MultiRound):
    """MR without the rounds whose aggregate barely moved the score."""

    name = "gtg"
    least_change = 0.01
