"""Maps (round, client) to a row of the update matrix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedworth.aggregation.mean import normalised
from fedworth.run import Run


@dataclass(frozen=True)
class RoundIndex:
    """One round, without the clients whose weight in it was 0."""

    number: int
    step: int  # the row of the server's step
    clients: Tensor  # their places in `run.clients`
    updates: Tensor  # the rows of their updates
    weights: Tensor

    def alone(self) -> RoundIndex:
        """The same round in a matrix of its own: the model before it, the step, and the updates."""
        return replace(self, step=1, updates=2 + torch.arange(len(self.clients)))

    def shares(self, coalitions: Tensor) -> Tensor:
        """[coalitions, clients present]: each one's part in the mean. All 0 if none is a member."""
        return normalised(coalitions[:, self.clients] * self.weights.to(coalitions.device))

    def complete(self, coalitions: Tensor) -> Tensor:
        """Which coalitions hold everyone present, and so took the server's own step."""
        return coalitions[:, self.clients].all(1)

    def add_step(self, coefficients: Tensor, coalitions: Tensor) -> Tensor:
        """Move each coalition by its members' mean update, in place."""
        complete = self.complete(coalitions)
        coefficients[:, self.step] += complete
        coefficients[:, self.updates] += self.shares(coalitions) * ~complete[:, None]
        return coefficients


def index_rounds(run: Run) -> list[RoundIndex]:
    """The rounds that had replies, in the matrix's order of rows. One that hides them has no clients."""
    places = {client: place for place, client in enumerate(run.clients)}
    found, step = [], 1
    for round_ in run.rounds:
        if not round_.has_models:
            nobody = torch.empty(0, dtype=torch.int64)
            found.append(RoundIndex(round_.number, step, nobody, nobody, nobody.double()))
        elif round_.weights:
            weights = torch.tensor(list(round_.weights.values()), dtype=torch.float64)
            clients = torch.tensor([places[client] for client in round_.weights])
            counted = weights.nonzero().flatten()
            found.append(
                RoundIndex(round_.number, step, clients[counted], step + 1 + counted, weights[counted])
            )
        step += 1 + len(round_.weights) * round_.has_models
    return found


def travelled(rounds: list[RoundIndex], vectors: Tensor) -> Tensor:
    """The global model before each round, less the initial one. `vectors` stand for the matrix's rows."""
    steps = vectors[[index.step for index in rounds]]
    # Exactly zero at first: rounding, once made a unit vector, would pass for a direction.
    return torch.cat([torch.zeros_like(steps[:1]), steps[:-1].cumsum(0)])


def rows_of_global(rounds: list[RoundIndex], round_: int) -> list[int]:
    """The rows that sum to the global model before a round."""
    return [0, *(index.step for index in rounds[:round_])]


def sent_rows(rounds: list[RoundIndex]) -> dict[int, dict[int, int]]:
    """For each client that ever counted: the row of its update, by place in `rounds`."""
    sent: dict[int, dict[int, int]] = {}
    for round_, index in enumerate(rounds):
        for client, row in zip(index.clients.tolist(), index.updates.tolist(), strict=True):
            sent.setdefault(client, {})[round_] = row
    return sent


def evenly_spaced(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()
