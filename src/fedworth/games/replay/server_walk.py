"""Replay under a server that keeps state, with one pass over the run's matrix for each round."""

from functools import partial

import torch
from torch import Tensor

from fedworth.games.replay.prediction import Move, Predictor, Products, add_at
from fedworth.games.server_replay import ServerReplay
from fedworth.updates import ModelBatch
from fedworth.updates.matrix import squared_lengths


class ServerWalk:
    """A coalition is held as x − P, its offset from the global model of the round.

    What its members send depends on the offset's length and its products with the server's steps.
    Those are sums over the blocks, so each pass gathers them for the next.
    """

    def __init__(self, servers: ServerReplay, predictor: Predictor) -> None:
        self._servers, self._predictor = servers, predictor
        self._steps = torch.tensor([index.step for index in servers.rounds])
        self._among_steps = torch.zeros(len(self._steps), len(self._steps), dtype=torch.float64)
        for steps in map(Tensor.double, servers.measurable_blocks(self._steps)):
            self._among_steps.addmm_(steps, steps.T)

    def models(self, coalitions: Tensor, buffers: ModelBatch | None) -> ModelBatch:
        walk, count = self._servers, len(coalitions)
        ends, servers = walk.matrix.blank(1 + count), walk.fresh(count)
        for stack in ends.flat.values():
            stack.zero_()
        along, squared = torch.zeros(count, len(self._steps)).double(), torch.zeros(count).double()
        for round_, turn in enumerate(walk.turns(coalitions)):
            paths = self._paths(round_)
            products = partial(self._products, paths, along, squared)
            rows, on_rows, pull = self._mean(
                self._predictor.moves(round_, coalitions, products), paths, count
            )
            places = torch.searchsorted(rows, self._steps)
            along, squared = torch.zeros_like(along), torch.zeros_like(squared)
            for server, (key, columns, vectors) in zip(servers, walk.blocks(walk.matrix, rows), strict=True):
                offsets, steps = ends.flat[key][1:, columns], vectors.index_select(0, places)
                means = (on_rows @ vectors).addcmul_(offsets, pull, value=-1)
                offsets += turn.steps(server, means, steps[round_]).sub_(steps[round_])
                if round_ + 1 < len(steps):
                    measured = walk.measurable(offsets)
                    along += measured @ walk.measurable(steps).T
                    squared += squared_lengths(measured)
                else:
                    offsets += steps.sum(0)
                    ends.flat[key][0, columns] = vectors[0]
        return walk.models(ends, buffers)

    def _paths(self, round_: int) -> Tensor:
        """[rounds, steps]: each round's global model less this round's, as a sum of the server's steps."""
        before = torch.ones_like(self._among_steps).tril(-1)
        return before - before[round_]

    def _products(
        self, paths: Tensor, along: Tensor, squared: Tensor, coalitions: Tensor, anchors: Tensor
    ) -> Products:
        paths = paths[anchors]
        return Products(along[coalitions] @ paths.T, squared[coalitions], paths @ self._among_steps @ paths.T)

    def _mean(self, moves: list[Move], paths: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mean updates are `on_rows @ matrix[rows] − pull · offsets`."""
        rows = torch.cat([self._steps.new_zeros(1), self._steps, *(move.updates for move in moves)]).unique()
        on_rows, on_anchors = paths.new_zeros(count, len(rows)), paths.new_zeros(count, len(paths))
        for move in moves:
            add_at(on_rows, move.coalitions, torch.searchsorted(rows, move.updates), move.on_updates)
            add_at(on_anchors, move.coalitions, move.anchors, move.on_anchors)
        on_rows[:, torch.searchsorted(rows, self._steps)] = on_anchors @ paths
        dtype = self._servers.matrix.dtype
        return rows, on_rows.to(dtype), on_anchors.sum(1, keepdim=True).to(dtype)
