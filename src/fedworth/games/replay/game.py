"""Taking coalitions through the run, round by round."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fedworth.games.one_model import OneModelGame
from fedworth.games.replay.correction import SoloCorrection
from fedworth.games.replay.output_bounds import OutputBounds
from fedworth.games.replay.prediction import ANCHORS, Predictor
from fedworth.games.replay.response import (
    LEAST_LOCALITY,
    locality_for,
    measure_response,
    pull_alone_for,
    pull_for,
)
from fedworth.games.replay.server_walk import ServerWalk
from fedworth.games.replay.span_walk import SpanWalk
from fedworth.updates import ModelBatch
from fedworth.updates.matrix import CPU, squared_lengths

# The output layer settles sooner than those below it. These are their pulls, as parts of κ.
_HIDDEN_PULL, _OUTPUT_PULL = 0.8, 4 / 3
_HELD_WEIGHTS = 2**23
_WORTH_A_GPU = 1000  # coalitions; for fewer, its many small steps are quicker on the CPU
_ALONG_PATH, _ACROSS_PATH = 128, 384  # dimensions kept of a long run


class Replay(OneModelGame):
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
        self._walk = self._prepared_walk()
        rounds = (
            torch.cat([index.clients for index in self.history.rounds])
            .bincount(minlength=len(self.clients))
            .double()
        )
        self._anchor_weights_held = rounds * rounds.clamp(max=ANCHORS)
        solos = self.solos
        self.correction = solos and SoloCorrection(
            solos, self.finite(self.tested_alone()), self.nobody, self.everyone
        )
        if self.correction and self.correction.blend_part == 1:
            self.models_per_coalition = 0
        return []

    def predict(self, coalitions: Tensor) -> Tensor:
        return (
            self.correction.scores(coalitions, self.replayed)
            if self.correction
            else self.replayed(coalitions)
        )

    def replayed(self, coalitions: Tensor) -> Tensor:
        return self.finite(self.tested(coalitions))

    def models(self, coalitions: Tensor) -> ModelBatch:
        scored_on = torch.device(self.scorer.provenance.device or "cpu")
        device = scored_on if len(coalitions) >= _WORTH_A_GPU else CPU
        bounds = self._bounds.bounds(coalitions.to(device)) if self._bounds else None
        return replace(self._models(coalitions, device), bounds=bounds)

    def _prepared_walk(self) -> SpanWalk | ServerWalk:
        if servers := self.servers:
            self._predictor = self._fitted(servers.measurable_blocks)
            return ServerWalk(servers, self._predictor)
        vectors = _shortened(self.history.coordinates[:-1], [index.step for index in self.history.rounds])
        self._predictor = self._fitted(lambda: [vectors])
        return SpanWalk(self.history, vectors, self._predictor)

    def _fitted(self, blocks: Callable[[], Iterable[Tensor]]) -> Predictor:
        response, own = measure_response(self.history.rounds, blocks(), len(self.clients))
        pull, locality, alone = pull_for(response), LEAST_LOCALITY, None
        if self._stiffer:
            # A linear model's updates can be extrapolated far, but those of hidden layers cannot.
            pull, locality = _HIDDEN_PULL * pull, locality_for(response)
            alone = None if self.solos else pull_alone_for(response, own)
        squared = sum(map(squared_lengths, blocks()), torch.zeros(self.matrix.rows, dtype=torch.float64))
        return Predictor(self.history.rounds, squared.sqrt(), pull, locality, alone)

    def _models(self, coalitions: Tensor, device: torch.device) -> ModelBatch:
        walk, overrides = self._walk, self.history.buffers(coalitions)
        if isinstance(walk, ServerWalk):
            return walk.models(coalitions, overrides)
        walk = walk.on(device)
        # Each member's weights on its anchors are held for every round, so few coalitions go at once.
        held = (coalitions.double() @ self._anchor_weights_held).cumsum(0) // _HELD_WEIGHTS
        sizes = held.unique_consecutive(return_counts=True)[1].tolist()
        whole = self.history.initial(len(coalitions))
        head = torch.empty_like(whole, dtype=self.matrix.dtype)
        for rows in torch.arange(len(coalitions)).split(sizes):
            trace = walk.trace(coalitions[rows])
            whole[rows] = walk.coefficients(trace, 1)
            if self._stiffer:
                head[rows] = walk.coefficients(trace, _OUTPUT_PULL / _HIDDEN_PULL).to(head)
            del trace  # before the next is made
        return ModelBatch(
            self.matrix, whole, ModelBatch(self._stiffer, head, overrides) if self._stiffer else overrides
        )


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
