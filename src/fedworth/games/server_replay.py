"""Taking coalitions through a run under rules that are not plain FedAvg.

Rules work number by number. So they are followed a block of columns at a time, for a group of coalitions.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fedworth.aggregation.mean import normalised
from fedworth.aggregation.servers import CoalitionServers
from fedworth.updates import History, ModelBatch, UpdateMatrix
from fedworth.updates.matrix import BLOCK_NUMBERS, Block, InMemoryMatrix, cuts, squared_lengths

HELD_NUMBERS = 3 * 2**26  # of a group's models and servers
_COPIES = 3  # of a model, for each coalition: its own, and two in its server
_CACHED_NUMBERS = 2**18
_NARROWEST, _WIDEST = 2**12, 2**16  # columns stepped at once


@dataclass(frozen=True)
class Turn:
    """One round, as some coalitions' servers meet it."""

    restarts: bool
    skipped: int
    active: Tensor  # whether a coalition has a member present
    on_track: Tensor  # the places of those who have lacked nobody so far, and so retrace the run

    def steps(self, servers: CoalitionServers, mean_updates: Tensor, recorded: Tensor) -> Tensor:
        if self.restarts:
            servers.restart()
        steps = servers.step(mean_updates, self.active, self.skipped)
        steps[self.on_track] = recorded
        return steps


class _Stepping:
    """`matrix` stands for the run's."""

    def __init__(self, history: History, matrix: UpdateMatrix) -> None:
        self.history, self.matrix = history, matrix
        self.rule, self.rounds, recorded = history.run.server, history.rounds, history.run.rounds
        self._skipped = [recorded[index.number - 1].skipped for index in self.rounds]
        numbers = [0, *(index.number for index in self.rounds)]
        self._restarts = [any(round_.fresh_server for round_ in recorded[a:b]) for a, b in pairwise(numbers)]
        self._group_size = max(1, HELD_NUMBERS // max(1, _COPIES * matrix.parameters))
        cached = _CACHED_NUMBERS // min(64, self._group_size)
        self._width = max(_NARROWEST, min(_WIDEST, cached, BLOCK_NUMBERS // matrix.rows))

    def groups(self, coalitions: Tensor) -> Sequence[Tensor]:
        return coalitions.tensor_split(-(-len(coalitions) // self._group_size))

    def blocks(self, matrix: UpdateMatrix, rows: Tensor | None = None) -> Iterator[Block]:
        """Every matrix is cut alike."""
        return matrix.blocks(list(self.matrix.shapes), rows, self._width)

    def fresh(self, count: int) -> list[CoalitionServers]:
        """For each block."""
        sizes = (shape.numel() for shape in self.matrix.shapes.values())
        return [CoalitionServers(self.rule, count) for size in sizes for _ in cuts(size, self._width)]


class ServerReplay(_Stepping):
    """Each coalition has a server of its own.

    Adaptive steps leave the span of the updates, so they are taken on the parameters themselves.
    Those of a linear rule do not, and are taken on the coefficients of the run's rows.
    """

    def __init__(self, history: History) -> None:
        matrix = history.matrix
        self._in_span = history.run.server.is_linear and not matrix.is_sketched
        if self._in_span:
            rows = {"coefficients": torch.eye(matrix.rows, dtype=torch.float64)}
            matrix = InMemoryMatrix(matrix.rows, rows, torch.float64)
        super().__init__(history, matrix)

    def measurable(self, vectors: Tensor) -> Tensor:
        """Some rows of a block, such that their inner products add up to those of the parameters."""
        return vectors @ self.history.coordinates[:-1] if self._in_span else vectors

    def measurable_blocks(self, rows: Tensor | None = None) -> Iterator[Tensor]:
        return (self.measurable(block.vectors) for block in self.blocks(self.matrix, rows))

    def models(self, ends: InMemoryMatrix, buffers: ModelBatch | None) -> ModelBatch:
        """`ends` are the initial model, and how far each coalition went from it."""
        if not self._in_span:
            return ModelBatch.displaced(ends, buffers)
        [rows] = ends.flat.values()
        return ModelBatch(self.history.matrix, rows[0] + rows[1:], buffers)

    def turns(self, coalitions: Tensor) -> Iterator[Turn]:
        on_track = torch.ones(len(coalitions), dtype=torch.bool)
        for index, restarts, skipped in zip(self.rounds, self._restarts, self._skipped, strict=True):
            on_track &= index.complete(coalitions)
            yield Turn(restarts, skipped, coalitions[:, index.clients].any(1), on_track.nonzero().flatten())

    def gain(self) -> float:
        """How far the run's own server stepped for each unit of its mean updates."""
        shares = [normalised(index.weights).to(self.matrix.dtype) for index in self.rounds]
        stepped, sent = squares = torch.zeros(2, len(self.rounds), dtype=torch.float64)
        for vectors in self.measurable_blocks():
            means = [own @ vectors[index.updates] for own, index in zip(shares, self.rounds, strict=True)]
            stepped += squared_lengths(vectors[[index.step for index in self.rounds]])
            sent += squared_lengths(torch.stack(means))
        stepped, sent = squares.sqrt().sum(1)
        return float(stepped / sent) if sent else 1.0

    def walk(self, coalitions: Tensor) -> InMemoryMatrix:
        """The ends of coalitions whose members send the recorded updates."""
        ends, turns = self.matrix.blank(1 + len(coalitions)), list(self.turns(coalitions))
        shares = [index.shares(coalitions).to(ends.dtype) for index in self.rounds]
        for key, columns, vectors in self.blocks(self.matrix):
            servers = CoalitionServers(self.rule, len(coalitions))
            position = vectors.new_zeros(len(coalitions), vectors.shape[1])
            for index, turn, own in zip(self.rounds, turns, shares, strict=True):
                position += turn.steps(servers, own @ vectors[index.updates], vectors[index.step])
            ends.flat[key][0, columns], ends.flat[key][1:, columns] = vectors[0], position
        return ends


class RecordedServer(_Stepping):
    """The run's own server, as it stood before each round."""

    def __init__(self, history: History) -> None:
        super().__init__(history, history.matrix)
        self._states: dict[int, list[CoalitionServers]] = {}  # before a round, for each block

    def models(self, round_: int, coalitions: Tensor, buffers: ModelBatch | None) -> ModelBatch:
        """Where it would have gone in that round on each coalition's replies."""
        index, ends = self.rounds[round_], self.matrix.blank(1 + len(coalitions))
        shares, complete = index.shares(coalitions).to(ends.dtype), index.complete(coalitions).nonzero()
        blocks = self.blocks(self.history.round_matrix(round_))
        for server, (key, columns, vectors) in zip(self._before(round_), blocks, strict=True):
            steps = server.preview(shares @ vectors[2:], self._skipped[round_])
            steps[complete[:, 0]] = vectors[1]
            ends.flat[key][0, columns], ends.flat[key][1:, columns] = vectors[0], steps
        return ModelBatch.displaced(ends, buffers)

    def _before(self, round_: int) -> list[CoalitionServers]:
        """Rounds are asked for in order. So a streamed run keeps only the last state, and goes on from it."""
        if round_ in self._states:
            return self._states[round_]
        restarted = max((at for at in range(round_ + 1) if self._restarts[at]), default=0)
        start = max((at for at in self._states if restarted <= at < round_), default=restarted)
        servers = list(map(copy.copy, self._states.get(start) or self.fresh(1)))
        if not self.matrix.fits:
            self._states.clear()
        for at in range(start, round_):
            shares = normalised(self.rounds[at].weights)[None].to(self.matrix.dtype)
            for server, block in zip(servers, self.blocks(self.history.round_matrix(at)), strict=True):
                server.step(shares @ block.vectors[2:], torch.ones(1, dtype=torch.bool), self._skipped[at])
        self._states[round_] = servers
        return servers
