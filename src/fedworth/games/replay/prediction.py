"""What each client would have sent from a model that it never saw."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth.aggregation.mean import dominance, normalised
from fedworth.updates.rounds import RoundIndex, evenly_spaced, sent_rows

PULL_CAP = 3  # times the client's longest update
ANCHORS = 32
_RIDGE = 1e-10


@dataclass(frozen=True)
class _Cohort:
    """Clients who took part in the same rounds, and so share their anchors."""

    clients: Tensor
    rounds: Tensor  # places in the run's rounds
    updates: Tensor  # [clients, rounds]: rows of the matrix


@dataclass(frozen=True)
class Move:
    """One cohort's part of a mean update: Σ on_updates·Δ + Σ on_anchors·(P − x)."""

    coalitions: Tensor
    updates: Tensor
    on_updates: Tensor
    anchors: Tensor
    on_anchors: Tensor


class Products(NamedTuple):
    """Inner products in float64. They are measured from the round's model, to keep small distances exact."""

    along: Tensor  # [coalitions, anchors]
    squared: Tensor  # of each coalition with itself
    among: Tensor  # [anchors, anchors]


Measure = Callable[[Tensor, Tensor], Products]  # of the places of some coalitions, and of some rounds


class Predictor:
    """`lengths` are those of the rows of the run's matrix."""

    def __init__(
        self, rounds: list[RoundIndex], lengths: Tensor, pull: float, locality: float, alone: Tensor | None
    ) -> None:
        """`alone` is the part of `pull` that each client gets where it is alone in a coalition."""
        self._rounds, self.pull, self.locality, self._alone = rounds, pull, locality, alone
        sent, by_rounds = sent_rows(rounds), defaultdict(list)
        # Bounded by the client's own updates, so that one who barely moves is barely pulled.
        self._longest_pull = torch.zeros(1 + max(sent), dtype=torch.float64)
        for client, rows in sent.items():
            by_rounds[tuple(rows)].append(client)
            self._longest_pull[client] = PULL_CAP * lengths[list(rows.values())].max()
        self._cohorts: list[list[_Cohort]] = [[] for _ in rounds]
        for attended, clients in by_rounds.items():
            updates = torch.tensor([list(sent[client].values()) for client in clients])
            cohort = _Cohort(torch.tensor(clients), torch.tensor(attended), updates)
            for round_ in attended:
                self._cohorts[round_].append(cohort)

    def moves(self, round_: int, coalitions: Tensor, measure: Measure) -> list[Move]:
        index = self._rounds[round_]
        shares = coalitions.new_zeros(coalitions.shape, dtype=torch.float64)
        shares[:, index.clients] = present = index.shares(coalitions)
        pulls = shares.new_tensor(self.pull).expand_as(shares)
        if self._alone is not None:
            pulls = pulls.clone()
            lone = dominance(present, normalised(index.weights).to(present))
            pulls[:, index.clients] *= 1 - lone * (1 - self._alone[index.clients].to(present))
        return [self._move(round_, shares, pulls, measure, cohort) for cohort in self._cohorts[round_]]

    def _move(self, round_: int, shares: Tensor, pulls: Tensor, measure: Measure, cohort: _Cohort) -> Move:
        """Each member sends Σ a·Δ − κ·(x − Σ a·P)."""
        coalitions = shares[:, cohort.clients].any(1).nonzero().flatten()
        shares = shares[coalitions[:, None], cohort.clients]
        current = (cohort.rounds == round_).nonzero().flatten()
        chosen = torch.cat([evenly_spaced(len(cohort.rounds), ANCHORS), current]).unique()
        anchors = cohort.rounds[chosen]
        weights, distance = _anchor_weights(
            measure(coalitions, anchors), int((anchors < round_).sum()), self.locality
        )
        pull = (self._longest_pull[cohort.clients].to(distance) / distance[:, None]).nan_to_num(0)
        pull = pull.minimum(pulls[coalitions[:, None], cohort.clients])
        return Move(
            coalitions,
            cohort.updates[:, chosen].flatten(),
            (shares[:, :, None] * weights[:, None, :]).flatten(1),
            anchors,
            (shares * pull).sum(1, keepdim=True) * weights,
        )


def add_at(table: Tensor, rows: Tensor, columns: Tensor, numbers: Tensor) -> None:
    """`table[rows[:, None], columns] += numbers`, several times quicker."""
    cells = rows[:, None] * table.shape[1] + columns.to(rows.device)
    table.view(-1).scatter_add_(0, cells.flatten(), numbers.flatten())


def _anchor_weights(measured: Products, current: int, locality: float) -> tuple[Tensor, Tensor]:
    """The a with Σa = 1 that minimises ‖x − Σ a·P‖² + μ·Σ a²·‖x − P‖², and the length ‖x − Σ a·P‖."""
    along, squared, among = measured
    products = among - along[:, :, None] - along[:, None, :] + squared[:, None, None]
    diagonal = products.diagonal(dim1=1, dim2=2).clamp_min(0)
    ridge = _RIDGE * diagonal.mean(1, keepdim=True)
    system = products + torch.diag_embed(locality * diagonal + torch.where(ridge > 0, ridge, 1))
    weights = torch.linalg.solve_ex(system, torch.ones_like(diagonal)).result
    weights /= weights.sum(1, keepdim=True)
    weights[squared == 0] = torch.eye(len(among))[current].to(weights)
    return weights, ((products * weights[:, None, :]).sum(2) * weights).sum(1).clamp_min(0).sqrt()
