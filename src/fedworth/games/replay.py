"""Replay: predict what each member would have sent from where the coalition really stands."""

from dataclasses import replace

import torch
from torch import Tensor

from fedworth.evaluators.output_layer import output_layer
from fedworth.games.prediction import ANCHORS, Move, Predictor
from fedworth.games.reach import Reach
from fedworth.games.recorded import RecordedGame
from fedworth.games.response import LEAST_LOCALITY, locality_for, measure_response, pull_for
from fedworth.mixtures import Mixtures

# The output layer settles sooner than those below it. These are their pulls, as parts of κ.
_HIDDEN_PULL, _OUTPUT_PULL = 0.8, 4 / 3
_HELD_WEIGHTS = 2**23
_ALONG_PATH, _ACROSS_PATH = 128, 384  # dimensions kept of a long run
History = list[tuple[Tensor, list[Move]]]  # for each round: who retraced it, and how the others moved


class Replay(RecordedGame):
    """Under FedAvg, a coalition's model never leaves the span of the recorded updates.

    So the run is replayed on short vectors with the updates' inner products, and what comes out
    is a row of coefficients for each coalition.
    """

    name = "replay"
    revision = 2

    def output_layer(self) -> list[str]:
        sample = self.evaluator.test.batches[0].first(4)
        return [key for key in output_layer(self.evaluator.network, sample) if key in self.span.shapes]

    def prepare(self) -> list[str]:
        trained, head = self.evidence.trained, self.span.only(self.output_layer())
        gain = self.servers.gain() if self.servers else 1
        self._reach = Reach(self.turns, head, trained, gain) if head.shapes else None
        self._stiffer = head if 0 < head.parameters < self.span.parameters and not self.servers else None
        steps = [turn.step for turn in self.turns]
        vectors = self.servers.vectors if self.servers else _shortened(self.coordinates[:-1], steps)
        response = measure_response(self.turns, vectors, trained)
        pull, locality = pull_for(response), LEAST_LOCALITY
        if self._stiffer:
            # A linear model's updates can be extrapolated far, but those of hidden layers cannot.
            pull, locality = _HIDDEN_PULL * pull, locality_for(response)
        self._predictor = Predictor(self.turns, vectors, trained, pull, locality)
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
        bounds = self._reach.bounds(members) if self._reach else None
        return self.evaluator.scores(replace(self._models(members), bounds=bounds))

    def _models(self, members: Tensor) -> Mixtures:
        apart = self.buffers(members)
        if self.servers:
            return self.displaced(self.servers.walk(members, self._mean_update), apart)
        # Each member's weights on its anchors are held for every round, so few coalitions go at once.
        held = (members.double() @ self._anchor_weights_held).cumsum(0) // _HELD_WEIGHTS
        sizes = held.unique_consecutive(return_counts=True)[1].tolist()
        whole = self.start(len(members))
        head = torch.empty_like(whole, dtype=self.span.dtype)
        for rows in torch.arange(len(members)).split(sizes):
            history = self._history(members[rows])
            whole[rows] = self._coefficients(history, 1)
            if self._stiffer:
                head[rows] = self._coefficients(history, _OUTPUT_PULL / _HIDDEN_PULL).to(head)
            del history  # before the next is made
        return Mixtures(self.span, whole, Mixtures(self._stiffer, head, apart) if self._stiffer else apart)

    def _mean_update(self, round_: int, members: Tensor, position: Tensor) -> Tensor:
        return self._predictor.mean_update(self._predictor.moves(round_, members, position), position)

    def _history(self, members: Tensor) -> History:
        vectors, history = self._predictor.vectors, []
        position = vectors.new_zeros(len(members), vectors.shape[1])
        on_track = torch.ones(len(members), dtype=torch.bool)
        for round_, turn in enumerate(self.turns):
            # A coalition that has lacked nobody so far retraces the run.
            on_track = on_track & turn.complete(members)
            moves = self._predictor.moves(round_, members & ~on_track[:, None], position)
            position += self._predictor.mean_update(moves, position)
            position[on_track] += vectors[turn.step]
            history.append((on_track, moves))
        return history

    def _coefficients(self, history: History, pull: float) -> Tensor:
        """Where the moves lead if their pulls are `pull` times as strong."""
        count, steps = len(history[0][0]), [turn.step for turn in self.turns]
        coefficients = self.start(count)
        on_globals, kept = coefficients.new_zeros(count, len(steps)), coefficients.new_ones(count, 1)
        # Backwards, since each round's pull keeps only a part of all that came before it.
        for step, (retraced, moves) in zip(reversed(steps), reversed(history), strict=True):
            coefficients[:, step] = kept[:, 0] * retraced
            pulled = torch.zeros_like(kept)
            for move in moves:
                rows = move.coalitions[:, None]
                coefficients[rows, move.updates] += kept[move.coalitions] * move.on_updates
                on_globals[rows, move.anchors] += pull * kept[move.coalitions] * move.on_anchors
                pulled[move.coalitions] += pull * move.on_anchors.sum(1, keepdim=True)
            kept *= 1 - pulled
        # A round's global model holds the steps of all rounds before it.
        coefficients[:, steps] += on_globals.sum(1, keepdim=True) - on_globals.cumsum(1)
        return coefficients


class FirstReplay(Replay):
    """Saved results name this revision, which treats the output layer as any other."""

    revision = 1

    def output_layer(self) -> list[str]:
        return []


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
