"""What each client would have sent from a model that it never saw."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from fedworth.aggregation.mean import dominance, normalised
from fedworth.updates.rounds import RoundIndex, evenly_spaced, sent_rows, travelled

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


class Predictor:
    """`vectors` stand for the rows of the run's matrix. Positions are measured from the initial model."""

    def __init__(
        self, rounds: list[RoundIndex], vectors: Tensor, pull: float, locality: float, alone: Tensor | None
    ) -> None:
        """`alone` is the part of `pull` that each client gets where it is alone in a coalition."""
        self._rounds, self.vectors, self.pull, self.locality = rounds, vectors, pull, locality
        self._globals, self._alone = travelled(rounds, vectors), alone

        sent, by_rounds = sent_rows(rounds), defaultdict(list)
        lengths = vectors.norm(dim=1).double()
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

    def moves(self, round_: int, coalitions: Tensor, position: Tensor) -> list[Move]:
        index = self._rounds[round_]
        shares = torch.zeros(coalitions.shape, dtype=torch.float64)
        shares[:, index.clients] = present = index.shares(coalitions)
        pulls = shares.new_tensor(self.pull).expand_as(shares)
        if self._alone is not None:
            pulls = pulls.clone()
            lone = dominance(present, normalised(index.weights))
            pulls[:, index.clients] *= 1 - lone * (1 - self._alone[index.clients])
        return [self._move(round_, shares, pulls, position, cohort) for cohort in self._cohorts[round_]]

    def mean_update(self, moves: list[Move], position: Tensor) -> Tensor:
        # Many small moves become one matrix product.
        updates, anchors = (
            torch.cat([m.updates for m in moves]),
            torch.cat([m.anchors for m in moves]).unique(),
        )
        on_updates = position.new_zeros(len(position), len(updates))
        on_anchors, start = position.new_zeros(len(position), len(anchors)), 0
        for move in moves:
            on_updates[move.coalitions, start : start + len(move.updates)] = move.on_updates.to(position)
            on_anchors[move.coalitions[:, None], torch.searchsorted(anchors, move.anchors)] += (
                move.on_anchors.to(position)
            )
            start += len(move.updates)
        mean = position * -on_anchors.sum(1, keepdim=True)
        return mean.addmm_(on_updates, self.vectors[updates]).addmm_(on_anchors, self._globals[anchors])

    def _move(self, round_: int, shares: Tensor, pulls: Tensor, position: Tensor, cohort: _Cohort) -> Move:
        """Each member sends Σ a·Δ − κ·(x − Σ a·P)."""
        coalitions = shares[:, cohort.clients].any(1).nonzero().flatten()
        shares = shares[coalitions[:, None], cohort.clients]
        current = (cohort.rounds == round_).nonzero().flatten()
        chosen = torch.cat([evenly_spaced(len(cohort.rounds), ANCHORS), current]).unique()
        anchors = cohort.rounds[chosen]
        weights, distance = _anchor_weights(
            position[coalitions], self._globals[anchors], int((anchors < round_).sum()), self.locality
        )
        pull = (self._longest_pull[cohort.clients] / distance[:, None]).nan_to_num(0)
        pull = pull.minimum(pulls[coalitions[:, None], cohort.clients])
        return Move(
            coalitions,
            cohort.updates[:, chosen].flatten(),
            (shares[:, :, None] * weights[:, None, :]).flatten(1),
            anchors,
            (shares * pull).sum(1, keepdim=True) * weights,
        )


def _anchor_weights(
    position: Tensor, anchors: Tensor, current: int, locality: float
) -> tuple[Tensor, Tensor]:
    """The a with Σa = 1 that minimises ‖x − Σ a·P‖² + μ·Σ a²·‖x − P‖², and the length ‖x − Σ a·P‖."""
    # Measured from the current round's model, which keeps small distances exact.
    position, anchors = position.sub_(anchors[current]), anchors - anchors[current]
    along, squared = (position @ anchors.T).double(), position.norm(dim=1).double().square()
    products = (anchors @ anchors.T) - along[:, :, None] - along[:, None, :] + squared[:, None, None]
    diagonal = products.diagonal(dim1=1, dim2=2).clamp_min(0)
    ridge = _RIDGE * diagonal.mean(1, keepdim=True)
    system = products + torch.diag_embed(locality * diagonal + torch.where(ridge > 0, ridge, 1))
    weights = torch.linalg.solve_ex(system, torch.ones_like(diagonal)).result
    weights /= weights.sum(1, keepdim=True)
    weights[squared == 0] = torch.eye(len(anchors), dtype=weights.dtype)[current]
    return weights, ((products * weights[:, None, :]).sum(2) * weights).sum(1).clamp_min(0).sqrt()
