"""Replay under FedAvg, where a coalition's model never leaves the span of the recorded updates."""

from functools import partial

import torch
from torch import Tensor

from fedworth.games.replay.prediction import Move, Predictor, Products, add_at
from fedworth.updates import History
from fedworth.updates.rounds import travelled

Trace = list[tuple[Tensor, list[Move]]]  # for each round: who retraced it, and how the others moved


class SpanWalk:
    """`vectors` stand for the rows of the run's matrix. Positions are measured from the initial model."""

    def __init__(self, history: History, vectors: Tensor, predictor: Predictor) -> None:
        self._history, self._vectors, self._predictor = history, vectors, predictor
        self._globals = travelled(history.rounds, vectors)

    def on(self, device: torch.device) -> SpanWalk:
        return SpanWalk(self._history, self._vectors.to(device), self._predictor)

    def trace(self, coalitions: Tensor) -> Trace:
        coalitions = coalitions.to(self._vectors.device)
        position, trace = self._vectors.new_zeros(len(coalitions), self._vectors.shape[1]), []
        on_track = coalitions.new_ones(len(coalitions))
        for round_, index in enumerate(self._history.rounds):
            # A coalition that has lacked nobody so far retraces the run.
            on_track = on_track & index.complete(coalitions)
            products = partial(self._products, round_, position - self._globals[round_])
            moves = self._predictor.moves(round_, coalitions & ~on_track[:, None], products)
            position += self._mean_update(moves, position)
            position[on_track] += self._vectors[index.step]
            trace.append((on_track, moves))
        return trace

    def coefficients(self, trace: Trace, pull: float) -> Tensor:
        """Where the moves lead if their pulls are `pull` times as strong."""
        count, steps = len(trace[0][0]), [index.step for index in self._history.rounds]
        coefficients = self._history.initial(count).to(self._vectors.device)
        on_globals, kept = coefficients.new_zeros(count, len(steps)), coefficients.new_ones(count, 1)
        # Backwards, since each round's pull keeps only a part of all that came before it.
        for step, (retraced, moves) in zip(reversed(steps), reversed(trace), strict=True):
            coefficients[:, step] = kept[:, 0] * retraced
            pulled = torch.zeros_like(kept)
            for move in moves:
                own = kept[move.coalitions]
                add_at(coefficients, move.coalitions, move.updates, own * move.on_updates)
                add_at(on_globals, move.coalitions, move.anchors, pull * own * move.on_anchors)
                pulled[move.coalitions] += pull * move.on_anchors.sum(1, keepdim=True)
            kept *= 1 - pulled
        # A round's global model holds the steps of all rounds before it.
        coefficients[:, steps] += on_globals.sum(1, keepdim=True) - on_globals.cumsum(1)
        return coefficients.cpu()

    def _products(self, round_: int, offsets: Tensor, coalitions: Tensor, anchors: Tensor) -> Products:
        offsets, paths = offsets.index_select(0, coalitions), self._globals[anchors] - self._globals[round_]
        return Products(offsets @ paths.T, offsets.norm(dim=1).square(), paths @ paths.T)

    def _mean_update(self, moves: list[Move], position: Tensor) -> Tensor:
        # Many small moves become one matrix product.
        updates = torch.cat([move.updates for move in moves])
        anchors = torch.cat([move.anchors for move in moves]).unique()
        on_updates = position.new_zeros(len(position), len(updates))
        on_anchors, start = position.new_zeros(len(position), len(anchors)), 0
        for move in moves:
            on_updates[:, start : start + len(move.updates)].index_copy_(0, move.coalitions, move.on_updates)
            add_at(on_anchors, move.coalitions, torch.searchsorted(anchors, move.anchors), move.on_anchors)
            start += len(move.updates)
        mean = position * -on_anchors.sum(1, keepdim=True)
        return mean.addmm_(on_updates, self._vectors[updates]).addmm_(on_anchors, self._globals[anchors])
