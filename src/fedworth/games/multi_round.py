"""Multi-round reconstruction, MR (Song, Tong and Wei 2019), and GTG's game (Liu et al. 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedworth.games.recorded import RecordedGame
from fedworth.games.server_replay import RecordedServer
from fedworth.updates import ModelBatch


class MultiRound(RecordedGame):
    """U(nobody) + Σ over rounds of [U(P + the coalition's mean update) − U(P)], P being the global model."""

    name = "mr"
    least_change = -1.0  # a round counts if it moved the score by more than this

    def prepare(self) -> list[str]:
        self._server = None if self.history.run.server.is_plain else RecordedServer(self.history)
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
        groups = self._server.groups(coalitions) if self._server else [coalitions]
        return torch.cat([self.scorer.scores(self._round_models(round_, group)) for group in groups])

    def _round_models(self, round_: int, coalitions: Tensor) -> ModelBatch:
        buffers = self.history.buffers(coalitions, slice(round_, round_ + 1))
        if self._server:
            return self._server.models(round_, coalitions, buffers)
        matrix = self.history.round_matrix(round_)
        coefficients = self.history.initial(len(coalitions), matrix.rows)
        self.history.rounds[round_].alone().add_step(coefficients, coalitions)
        return ModelBatch(matrix, coefficients, buffers)


class Gtg(MultiRound):
    """MR without the rounds whose aggregate barely moved the score."""

    name = "gtg"
    least_change = 0.01
