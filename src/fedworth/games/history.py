"""Who sent which row of a run's span."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedworth.run import Run


@dataclass(frozen=True)
class Turn:
    """One round, without the clients whose weight in it was 0."""

    number: int
    step: int  # the row of the server's step
    clients: Tensor  # their places in `run.clients`
    updates: Tensor  # the rows of their updates
    weights: Tensor

    def alone(self) -> "Turn":
        """The same round in a span of its own: the model before it, the step, and the updates."""
        return replace(self, step=1, updates=2 + torch.arange(len(self.clients)))

    def shares(self, members: Tensor) -> Tensor:
        """[coalitions, clients present]: each one's part in the mean. All 0 if none is a member."""
        weights = members[:, self.clients] * self.weights
        total = weights.sum(1, keepdim=True)
        return weights / torch.where(total > 0, total, 1)

    def complete(self, members: Tensor) -> Tensor:
        """Which coalitions hold everyone present, and so took the server's own step."""
        return members[:, self.clients].all(1)

    def add_step(self, coefficients: Tensor, members: Tensor) -> Tensor:
        """Move each coalition by its members' mean update, in place."""
        complete = self.complete(members)
        coefficients[:, self.step] += complete
        coefficients[:, self.updates] += self.shares(members) * ~complete[:, None]
        return coefficients


def turns(run: Run) -> list[Turn]:
    """The rounds that had replies, in `RecordedSpan`'s order of rows."""
    places = {client: place for place, client in enumerate(run.clients)}
    found, step = [], 1
    for round_ in run.rounds:
        if round_.weights:
            weights = torch.tensor(list(round_.weights.values()), dtype=torch.float64)
            clients = torch.tensor([places[client] for client in round_.weights])
            counted = weights.nonzero().flatten()
            found.append(Turn(round_.number, step, clients[counted], step + 1 + counted, weights[counted]))
        step += 1 + len(round_.weights)
    return found


def travelled(turns: list[Turn], vectors: Tensor) -> Tensor:
    """The global model before each round, less the initial one. `vectors` stand for the span's rows."""
    steps = vectors[[turn.step for turn in turns]]
    # Exactly zero at first: rounding, once made a unit vector, would pass for a direction.
    return torch.cat([torch.zeros_like(steps[:1]), steps[:-1].cumsum(0)])


def rows_of_global(turns: list[Turn], round_: int) -> list[int]:
    """The rows that sum to the global model before a round."""
    return [0, *(turn.step for turn in turns[:round_])]


def sent_rows(turns: list[Turn]) -> dict[int, dict[int, int]]:
    """For each client that ever counted: the row of its update, by place in `turns`."""
    sent: dict[int, dict[int, int]] = {}
    for round_, turn in enumerate(turns):
        for client, row in zip(turn.clients.tolist(), turn.updates.tolist(), strict=True):
            sent.setdefault(client, {})[round_] = row
    return sent


def evenly_spaced(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()
