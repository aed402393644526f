"""Taking coalitions through a run under rules that are not plain FedAvg."""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from fedworth.aggregation.mean import normalised
from fedworth.aggregation.servers import CoalitionServers
from fedworth.errors import FedworthError
from fedworth.run import Run
from fedworth.updates import UpdateMatrix
from fedworth.updates.rounds import RoundIndex

MOST_BYTES = 12e9
MeanUpdate = Callable[[int, Tensor, Tensor], Tensor]  # of the round, the coalitions and their positions


class ServerReplay:
    """Takes coalitions through a run whose server keeps state.

    Adaptive steps leave the span of the updates, so this works on whole parameter vectors.
    """

    def __init__(self, run: Run, rounds: list[RoundIndex], matrix: UpdateMatrix) -> None:
        size = matrix.rows * matrix.parameters * matrix.dtype.itemsize
        if size > MOST_BYTES:
            raise FedworthError(
                f"A run under {run.server} is valued in memory, and its updates take {size / 1e9:.1f} GB, "
                f"over the limit of {MOST_BYTES / 1e9:.0f} GB. Record only the weights that are trained."
            )
        self.vectors, self._rule, self._rounds = matrix.dense(), run.server, rounds
        self._skipped = [run.rounds[index.number - 1].skipped for index in rounds]
        numbers = [0, *(index.number for index in rounds)]
        self._restarts = [
            any(round_.fresh_server for round_ in run.rounds[a:b]) for a, b in pairwise(numbers)
        ]

    def recorded_mean(self, round_: int, coalitions: Tensor, position: Tensor | None = None) -> Tensor:
        index = self._rounds[round_]
        return index.shares(coalitions).to(self.vectors) @ self.vectors[index.updates]

    def gain(self) -> float:
        """How far the run's own server stepped for each unit of its mean updates."""
        stepped = sum(self.vectors[index.step].norm() for index in self._rounds)
        means = (normalised(i.weights).to(self.vectors) @ self.vectors[i.updates] for i in self._rounds)
        sent = sum(mean.norm() for mean in means)
        return float(stepped / sent) if sent else 1.0

    def walk(self, coalitions: Tensor, mean_update: MeanUpdate) -> Tensor:
        """Where each coalition ends, from the initial model, if its members send `mean_update`."""
        servers = CoalitionServers(self._rule, len(coalitions))
        position = self.vectors.new_zeros(len(coalitions), self.vectors.shape[1])
        on_track = torch.ones(len(coalitions), dtype=torch.bool)
        for round_, index in enumerate(self._rounds):
            if self._restarts[round_]:
                servers.restart()
            on_track &= index.complete(coalitions)
            steps = servers.step(
                mean_update(round_, coalitions, position),
                coalitions[:, index.clients].any(1),
                self._skipped[round_],
            )
            steps[on_track] = self.vectors[index.step]
            position += steps
        return position

    def one_round(self, round_: int, coalitions: Tensor) -> Tensor:
        """Where the run's own server, as it stood, would have gone on each coalition's replies."""
        server, position = self._before[round_]
        steps = server.preview(self.recorded_mean(round_, coalitions), self._skipped[round_])
        steps[self._rounds[round_].complete(coalitions)] = self.vectors[self._rounds[round_].step]
        return position + steps

    @cached_property
    def _before(self) -> list[tuple[CoalitionServers, Tensor]]:
        server, position, found = CoalitionServers(self._rule, 1), torch.zeros_like(self.vectors[0]), []
        for round_, index in enumerate(self._rounds):
            if self._restarts[round_]:
                server.restart()
            found.append((copy.copy(server), position))
            everyone = torch.ones(1, int(index.clients.max()) + 1, dtype=torch.bool)
            server.step(self.recorded_mean(round_, everyone), everyone[:, 0], self._skipped[round_])
            position = position + self.vectors[index.step]
        return found
