"""Replay: predict what each member would have sent from where the coalition really stands."""

import torch
from torch import Tensor

from fedworth.games.prediction import ANCHORS, Predictor
from fedworth.games.recorded import RecordedGame
from fedworth.mixtures import Mixtures

_HELD_WEIGHTS = 2**23
_ALONG_PATH, _ACROSS_PATH = 128, 384  # dimensions kept of a long run


class Replay(RecordedGame):
    """Under FedAvg, a coalition's model never leaves the span of the recorded updates.

    So the run is replayed on short vectors with the updates' inner products, and what comes out
    is a row of coefficients for each coalition.
    """

    name = "replay"

    def prepare(self) -> list[str]:
        vectors = (
            self.servers.vectors
            if self.servers
            else _shortened(self.coordinates[:-1], [turn.step for turn in self.turns])
        )
        self._predictor = Predictor(self.turns, vectors, self.evidence.trained)
        self._untrained = self.evidence.untrained
        rounds = (
            torch.cat([turn.clients for turn in self.turns]).bincount(minlength=len(self.clients)).double()
        )
        self._anchor_weights_held = rounds * rounds.clamp(max=ANCHORS)
        return [
            f"{self.clients[client]!r} sent only what looks like zeros or noise, which earns nothing."
            for client in self._untrained.nonzero().flatten().tolist()
        ]

    def utilities(self, members: Tensor) -> Tensor:
        if not self._untrained.any():
            return self._replayed(members)
        # Zeros or noise can help, by luck or by damping a step. That takes no data, so it earns nothing.
        everyone = torch.ones_like(members[:1])
        distinct, places = torch.cat([members, members & ~self._untrained, everyone]).unique(
            dim=0, return_inverse=True
        )
        scores, without, recorded = self._replayed(distinct)[places].split([len(members), len(members), 1])
        # If they helped the recorded run, whose score stands, the others together get the credit.
        all_others = (members | self._untrained).all(1, keepdim=True) & ~self._untrained.all()
        without = torch.where(all_others & (recorded[:, :1] > without[:, :1]), recorded, without)
        joined = (members & self._untrained).any(1, keepdim=True)
        helped = scores[:, :1] > without[:, :1]
        return torch.where(members.all(1, keepdim=True) | (joined & ~helped), scores, without)

    def _replayed(self, members: Tensor) -> Tensor:
        buffers = self.buffers(members)
        if self.servers:
            return self.evaluator.scores(
                self.displaced(self.servers.walk(members, self._mean_update), buffers)
            )
        # Each member's weights on its anchors are held for every round, so few coalitions go at once.
        held = (members.double() @ self._anchor_weights_held).cumsum(0) // _HELD_WEIGHTS
        parts = members.split(held.unique_consecutive(return_counts=True)[1].tolist())
        coefficients = torch.cat([self._coefficients(part) for part in parts])
        return self.evaluator.scores(Mixtures(self.span, coefficients, buffers))

    def _mean_update(self, round_: int, members: Tensor, position: Tensor) -> Tensor:
        return self._predictor.mean_update(self._predictor.moves(round_, members, position), position)

    def _coefficients(self, members: Tensor) -> Tensor:
        vectors, steps = self._predictor.vectors, [turn.step for turn in self.turns]
        position, history = vectors.new_zeros(len(members), vectors.shape[1]), []
        on_track = torch.ones(len(members), dtype=torch.bool)
        for round_, turn in enumerate(self.turns):
            # A coalition that has lacked nobody so far retraces the run.
            on_track = on_track & turn.complete(members)
            moves = self._predictor.moves(round_, members & ~on_track[:, None], position)
            position += self._predictor.mean_update(moves, position)
            position[on_track] += vectors[turn.step]
            history.append((turn, on_track, moves))

        # Backwards, since each round's pull keeps only a part of all that came before it.
        coefficients, on_globals = self.start(len(members)), vectors.new_zeros(len(members), len(steps))
        kept = vectors.new_ones(len(members), 1)
        for turn, retraced, moves in reversed(history):
            coefficients[:, turn.step] = kept[:, 0] * retraced
            pulled = torch.zeros_like(kept)
            for move in moves:
                rows = move.coalitions[:, None]
                coefficients[rows, move.updates] += kept[move.coalitions] * move.on_updates
                on_globals[rows, move.anchors] += kept[move.coalitions] * move.on_anchors
                pulled[move.coalitions] += move.on_anchors.sum(1, keepdim=True)
            kept *= 1 - pulled
        # A round's global model holds the steps of all rounds before it.
        coefficients[:, steps] += on_globals.sum(1, keepdim=True) - on_globals.cumsum(1)
        return coefficients


def _shortened(vectors: Tensor, steps: list[int]) -> Tensor:
    """Vectors of bounded length, so that a round costs the same however long the run is.

    Anchors lie on the global model's path, so its directions are kept exactly. Of the rest only
    lengths matter, and a random projection keeps those to a few percent.
    """
    if vectors.shape[1] <= _ALONG_PATH + _ACROSS_PATH:
        return vectors
    path = torch.linalg.svd(vectors[steps], full_matrices=False).Vh[:_ALONG_PATH].T
    random = torch.randn(
        len(path), _ACROSS_PATH, dtype=vectors.dtype, generator=torch.Generator().manual_seed(0)
    )
    across = (random - path @ (path.T @ random)) / _ACROSS_PATH**0.5
    return vectors @ torch.cat([path, across], dim=1)
