"""Each coalition's own server, for rules that are not plain FedAvg."""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.games.history import Turn
from fedworth.mixtures import Span
from fedworth.run import Run
from fedworth.run.servers import Memory, ServerRule

MOST_BYTES = 12e9
MeanUpdate = Callable[[int, Tensor, Tensor], Tensor]  # of the round, the members and their positions


class CoalitionServers:
    """The state of `count` servers that follow one rule, each a row."""

    def __init__(self, rule: ServerRule, count: int) -> None:
        self._rule, self._count = rule, count
        self.restart()

    def restart(self) -> None:
        self._memory: Memory | None = None
        self._taken = torch.zeros(self._count, 1, dtype=torch.int64)

    def preview(self, mean_updates: Tensor, skipped: int = 0) -> Tensor:
        """The steps that these updates would bring, without taking them."""
        return self._rule.step(mean_updates, self._memory, self._taken + skipped)[0]

    def step(self, mean_updates: Tensor, active: Tensor, skipped: int = 0) -> Tensor:
        """[count, numbers]. A server that had no replies keeps its state and takes no step."""
        steps, memory = self._rule.step(mean_updates, self._memory, self._taken + skipped)
        idle = (~active).nonzero().flatten()
        if len(idle):
            kept = self._memory or tuple(torch.zeros_like(part) for part in memory)
            memory = tuple(new.index_copy(0, idle, old[idle]) for new, old in zip(memory, kept, strict=True))
            steps = steps.index_fill(0, idle, 0)
        self._memory, self._taken = memory, self._taken + active[:, None]
        return steps


class ServerReplay:
    """Takes coalitions through a run whose server keeps state.

    Adaptive steps leave the span of the updates, so this works on whole parameter vectors.
    """

    def __init__(self, run: Run, turns: list[Turn], span: Span) -> None:
        size = span.rows * span.parameters * span.dtype.itemsize
        if size > MOST_BYTES:
            raise FedworthError(
                f"A run under {run.server} is valued in memory, and its updates take {size / 1e9:.1f} GB, "
                f"over the limit of {MOST_BYTES / 1e9:.0f} GB. Record only the weights that are trained."
            )
        self.vectors, self._rule, self._turns = span.matrix(), run.server, turns
        self._skipped = [run.rounds[turn.number - 1].skipped for turn in turns]
        numbers = [0, *(turn.number for turn in turns)]
        self._restarts = [
            any(round_.fresh_server for round_ in run.rounds[a:b]) for a, b in pairwise(numbers)
        ]

    def recorded_mean(self, round_: int, members: Tensor, position: Tensor | None = None) -> Tensor:
        turn = self._turns[round_]
        return turn.shares(members).to(self.vectors) @ self.vectors[turn.updates]

    def gain(self) -> float:
        """How far the run's own server stepped for each unit of its mean updates."""
        stepped = sum(self.vectors[turn.step].norm() for turn in self._turns)
        means = (
            turn.weights.to(self.vectors) @ self.vectors[turn.updates] / turn.weights.sum()
            for turn in self._turns
        )
        sent = sum(mean.norm() for mean in means)
        return float(stepped / sent) if sent else 1.0

    def walk(self, members: Tensor, mean_update: MeanUpdate) -> Tensor:
        """Where each coalition ends, from the initial model, if its members send `mean_update`."""
        servers = CoalitionServers(self._rule, len(members))
        position = self.vectors.new_zeros(len(members), self.vectors.shape[1])
        on_track = torch.ones(len(members), dtype=torch.bool)
        for round_, turn in enumerate(self._turns):
            if self._restarts[round_]:
                servers.restart()
            on_track &= turn.complete(members)
            steps = servers.step(
                mean_update(round_, members, position), members[:, turn.clients].any(1), self._skipped[round_]
            )
            steps[on_track] = self.vectors[turn.step]
            position += steps
        return position

    def one_round(self, round_: int, members: Tensor) -> Tensor:
        """Where the run's own server, as it stood, would have gone on these members' replies."""
        server, position = self._before[round_]
        steps = server.preview(self.recorded_mean(round_, members), self._skipped[round_])
        steps[self._turns[round_].complete(members)] = self.vectors[self._turns[round_].step]
        return position + steps

    @cached_property
    def _before(self) -> list[tuple[CoalitionServers, Tensor]]:
        server, position, found = CoalitionServers(self._rule, 1), torch.zeros_like(self.vectors[0]), []
        for round_, turn in enumerate(self._turns):
            if self._restarts[round_]:
                server.restart()
            found.append((copy.copy(server), position))
            everyone = torch.ones(1, int(turn.clients.max()) + 1, dtype=torch.bool)
            server.step(self.recorded_mean(round_, everyone), everyone[:, 0], self._skipped[round_])
            position = position + self.vectors[turn.step]
        return found
