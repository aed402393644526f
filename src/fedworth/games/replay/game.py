"""Taking coalitions through the run, round by round."""

from dataclasses import replace

import torch
from torch import Tensor

from fedworth.games.recorded import RecordedGame
from fedworth.games.replay.correction import SoloCorrection
from fedworth.games.replay.output_bounds import OutputBounds
from fedworth.games.replay.prediction import ANCHORS, Move, Predictor
from fedworth.games.replay.response import (
    LEAST_LOCALITY,
    locality_for,
    measure_response,
    pull_alone_for,
    pull_for,
)
from fedworth.updates import ModelBatch

# The output layer settles sooner than those below it. These are their pulls, as parts of κ.
_HIDDEN_PULL, _OUTPUT_PULL = 0.8, 4 / 3
_HELD_WEIGHTS = 2**23
_ALONG_PATH, _ACROSS_PATH = 128, 384  # dimensions kept of a long run
Trace = list[tuple[Tensor, list[Move]]]  # for each round: who retraced it, and how the others moved


class Replay(RecordedGame):
    """Under FedAvg, a coalition's model never leaves the span of the recorded updates.

    So the run is replayed on short vectors with the updates' inner products, and what comes out
    is a row of coefficients for each coalition.
    """

    name = "replay"
    revision = 3

    def prepare(self) -> list[str]:
        head = self.matrix.only(list(self.history.roles.output_layer))
        gain = self.servers.gain() if self.servers else 1
        self._bounds = (
            OutputBounds(self.history.rounds, head, self.history.roles.output_layer, gain)
            if head.shapes
            else None
        )
        self._stiffer = head if 0 < head.parameters < self.matrix.parameters and not self.servers else None
        steps = [index.step for index in self.history.rounds]
        vectors = self.servers.vectors if self.servers else _shortened(self.history.coordinates[:-1], steps)
        response, own = measure_response(self.history.rounds, vectors, len(self.clients))
        pull, locality, alone = pull_for(response), LEAST_LOCALITY, None
        if self._stiffer:
            # A linear model's updates can be extrapolated far, but those of hidden layers cannot.
            pull, locality = _HIDDEN_PULL * pull, locality_for(response)
            alone = None if self.solos else pull_alone_for(response, own)
        self._predictor = Predictor(self.history.rounds, vectors, pull, locality, alone)
        rounds = (
            torch.cat([index.clients for index in self.history.rounds])
            .bincount(minlength=len(self.clients))
            .double()
        )
        self._anchor_weights_held = rounds * rounds.clamp(max=ANCHORS)
        solos = self.solos
        self.correction = solos and SoloCorrection(solos, self.replayed, self.nobody, self.everyone)
        return []

    def predict(self, coalitions: Tensor) -> Tensor:
        return self.correction.scores(coalitions) if self.correction else self.replayed(coalitions)

    def replayed(self, coalitions: Tensor) -> Tensor:
        bounds = self._bounds.bounds(coalitions) if self._bounds else None
        return self.finite(self.tested(coalitions, replace(self._models(coalitions), bounds=bounds)))

    def _models(self, coalitions: Tensor) -> ModelBatch:
        overrides = self.history.buffers(coalitions)
        if self.servers:
            return self.displaced(self.servers.walk(coalitions, self._mean_update), overrides)
        # Each member's weights on its anchors are held for every round, so few coalitions go at once.
        held = (coalitions.double() @ self._anchor_weights_held).cumsum(0) // _HELD_WEIGHTS
        sizes = held.unique_consecutive(return_counts=True)[1].tolist()
        whole = self.history.initial(len(coalitions))
        head = torch.empty_like(whole, dtype=self.matrix.dtype)
        for rows in torch.arange(len(coalitions)).split(sizes):
            trace = self._trace(coalitions[rows])
            whole[rows] = self._coefficients(trace, 1)
            if self._stiffer:
                head[rows] = self._coefficients(trace, _OUTPUT_PULL / _HIDDEN_PULL).to(head)
            del trace  # before the next is made
        return ModelBatch(
            self.matrix, whole, ModelBatch(self._stiffer, head, overrides) if self._stiffer else overrides
        )

    def _mean_update(self, round_: int, coalitions: Tensor, position: Tensor) -> Tensor:
        return self._predictor.mean_update(self._predictor.moves(round_, coalitions, position), position)

    def _trace(self, coalitions: Tensor) -> Trace:
        vectors, trace = self._predictor.vectors, []
        position = vectors.new_zeros(len(coalitions), vectors.shape[1])
        on_track = torch.ones(len(coalitions), dtype=torch.bool)
        for round_, index in enumerate(self.history.rounds):
            # A coalition that has lacked nobody so far retraces the run.
            on_track = on_track & index.complete(coalitions)
            moves = self._predictor.moves(round_, coalitions & ~on_track[:, None], position)
            position += self._predictor.mean_update(moves, position)
            position[on_track] += vectors[index.step]
            trace.append((on_track, moves))
        return trace

    def _coefficients(self, trace: Trace, pull: float) -> Tensor:
        """Where the moves lead if their pulls are `pull` times as strong."""
        count, steps = len(trace[0][0]), [index.step for index in self.history.rounds]
        coefficients = self.history.initial(count)
        on_globals, kept = coefficients.new_zeros(count, len(steps)), coefficients.new_ones(count, 1)
        # Backwards, since each round's pull keeps only a part of all that came before it.
        for step, (retraced, moves) in zip(reversed(steps), reversed(trace), strict=True):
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
