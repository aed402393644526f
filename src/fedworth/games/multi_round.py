"""Multi-round reconstruction, MR (Song, Tong and Wei 2019), and GTG's game (Liu et al. 2022)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedworth.games.history import rows_of_global
from fedworth.games.recorded import RecordedGame
from fedworth.mixtures import Mixtures, Span


class MultiRound(RecordedGame):
    """U(nobody) + Σ over rounds of [U(P + the coalition's mean update) − U(P)], P being the global model."""

    name = "mr"
    least_change = -1.0  # a round counts if it moved the score by more than this

    def prepare(self) -> list[str]:
        self._spans: dict[int, Span] = {}
        everyone = torch.ones(1, len(self.clients), dtype=torch.bool)
        nobody = Mixtures(self.span, self.start(1), self.buffers(~everyone))
        after = [self._round_scores(round_, everyone) for round_ in range(len(self.turns))]
        self._before = torch.cat([self.evaluator.scores(nobody), *after])
        self._counted = (self._before[:, 0].diff().abs() > self.least_change).nonzero().flatten().tolist()
        self.rounds = tuple(self.turns[round_].number for round_ in self._counted)
        self.models_per_coalition = max(1, len(self.rounds))
        if len(self.rounds) == len(self.turns):
            return []
        skipped = len(self.turns) - len(self.rounds)
        return [f"Rounds that moved the score by {self.least_change:g} or less do not count: {skipped} here."]

    def utilities(self, members: Tensor) -> Tensor:
        total, by_round = self._before[:1].repeat(len(members), 1), []
        for gains in self._gains(members):
            total += gains
            by_round.append(gains[:, :1].clone())
        return torch.cat([total, *by_round], dim=1)

    def _gains(self, members: Tensor) -> Iterator[Tensor]:
        for round_ in self._counted:
            turn = self.turns[round_]
            # Coalitions with the same members present have the same model.
            present = members.new_zeros(members.shape).index_fill_(1, turn.clients, True)
            distinct, places = (members & present).unique(dim=0, return_inverse=True)
            scores = self._before[round_ + turn.complete(distinct).long()]
            partial = distinct.any(1) & ~turn.complete(distinct)
            if partial.any():
                scores[partial] = self._round_scores(round_, distinct[partial])
            yield (scores - self._before[round_])[places]

    def _round_scores(self, round_: int, members: Tensor) -> Tensor:
        turn, buffers = self.turns[round_], self.buffers(members, slice(round_, round_ + 1))
        if self.servers:
            return self.evaluator.scores(self.displaced(self.servers.one_round(round_, members), buffers))
        coefficients = turn.alone().add_step(self.start(len(members), 2 + len(turn.clients)), members)
        return self.evaluator.scores(Mixtures(self._round_span(round_), coefficients, buffers))

    def _round_span(self, round_: int) -> Span:
        """The global model before the round, the server's step, and the updates."""
        if round_ in self._spans:
            return self._spans[round_]
        turn = self.turns[round_]
        rows = torch.zeros(2 + len(turn.clients), self.span.rows)
        rows[0, rows_of_global(self.turns, round_)] = 1
        rows[torch.arange(1, len(rows)), [turn.step, *turn.updates.tolist()]] = 1
        span = self.span.combined(rows)
        if self.span.fits:
            self._spans[round_] = span
        return span


class Gtg(MultiRound):
    """MR without the rounds whose aggregate barely moved the score."""

    name = "gtg"
    least_change = 0.01
