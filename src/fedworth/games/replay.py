"""Replay: predict what each member would have sent from where the coalition really stands."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from fedworth.games.history import evenly_spaced, sent_rows
from fedworth.games.recorded import RecordedGame
from fedworth.mixtures import Mixtures

PULL = 0.75  # κ: how much of a displacement one round of local training undoes
LOCALITY = 0.1  # μ: the price of leaning on a distant anchor
PULL_CAP = 3  # times the client's longest update
ANCHORS = 32
_RIDGE = 1e-10


@dataclass(frozen=True)
class _Cohort:
    """Clients who took part in the same rounds, and so share their anchors."""

    clients: Tensor
    rounds: Tensor  # places in `turns`
    updates: Tensor  # [clients, rounds]: rows of the span


class Replay(RecordedGame):
    """A coalition's model never leaves the span of the recorded updates.

    So the run is replayed on short vectors with the updates' inner products, and what comes out
    is a row of coefficients for each coalition.
    """

    name = "replay"

    def prepare(self) -> list[str]:
        self._vectors = self.coordinates[:-1]
        self._steps = torch.tensor([turn.step for turn in self.turns])
        # Each round's global model, as seen from the initial one.
        steps = self._vectors[self._steps]
        self._globals = steps.cumsum(0) - steps

        sent = sent_rows(self.turns)
        by_rounds = defaultdict(list)
        for client, rows in sent.items():
            by_rounds[tuple(rows)].append(client)
        self._cohorts: list[list[_Cohort]] = [[] for _ in self.turns]
        for rounds, clients in by_rounds.items():
            updates = torch.tensor([list(sent[client].values()) for client in clients])
            for round_ in rounds:
                self._cohorts[round_].append(_Cohort(torch.tensor(clients), torch.tensor(rounds), updates))

        evidence = self.evidence
        self._untrained = evidence.untrained
        lengths = self._vectors.norm(dim=1)
        self._longest_pull = torch.zeros(len(self.clients), dtype=torch.float64)
        for client, rows in sent.items():
            self._longest_pull[client] = (
                PULL_CAP * lengths[list(rows.values())].max() * evidence.trained[client]
            )
        return [
            f"{self.clients[client]!r} sent only what looks like zeros or noise, which earns nothing."
            for client in self._untrained.nonzero().flatten().tolist()
        ]

    def utilities(self, members: Tensor) -> Tensor:
        if not self._untrained.any():
            return self._replayed(members)
        # Zeros or noise can help, by luck or by damping a step. That takes no data, so it earns nothing.
        everyone = torch.ones_like(members[:1])
        distinct, places = torch.cat([members, members & ~self._untrained, everyone]).unique(
            dim=0, return_inverse=True
        )
        scores, without, recorded = self._replayed(distinct)[places].split([len(members), len(members), 1])
        # If they helped the recorded run, whose score stands, the others together get the credit.
        all_others = (members | self._untrained).all(1, keepdim=True) & ~self._untrained.all()
        without = torch.where(all_others & (recorded[:, :1] > without[:, :1]), recorded, without)
        joined = (members & self._untrained).any(1, keepdim=True)
        helped = scores[:, :1] > without[:, :1]
        return torch.where(members.all(1, keepdim=True) | (joined & ~helped), scores, without)

    def _replayed(self, members: Tensor) -> Tensor:
        return self.evaluator.scores(Mixtures(self.span, self.coefficients(members), self.buffers(members)))

    def coefficients(self, members: Tensor) -> Tensor:
        # The model is x = Σ on_updates·Δ + Σ on_globals·P, and `position` is x as a short vector.
        on_updates = torch.zeros(len(members), self.span.rows, dtype=torch.float64)
        on_globals = on_updates.new_zeros(len(members), len(self.turns))
        position = on_updates.new_zeros(len(members), self._vectors.shape[1])
        on_track = torch.ones(len(members), dtype=torch.bool)
        for round_, turn in enumerate(self.turns):
            # A coalition that has lacked nobody so far retraces the run.
            on_track &= turn.complete(members)
            shares = on_updates.new_zeros(members.shape)
            shares[:, turn.clients] = turn.shares(members) * ~on_track[:, None]
            kept = on_updates.new_ones(len(members), 1)
            moves = [self._move(position, shares, cohort, round_) for cohort in self._cohorts[round_]]
            for move in moves:
                kept[move.coalitions] -= move.to_anchors.sum(1, keepdim=True)
            for state in (on_updates, on_globals, position):
                state *= kept
            for move in moves:
                on_updates[move.coalitions[:, None], move.updates] += move.on_updates
                on_globals[move.coalitions[:, None], move.anchors] += move.to_anchors
                vectors = torch.cat([self._vectors[move.updates], self._globals[move.anchors]])
                position.index_add_(
                    0, move.coalitions, torch.cat([move.on_updates, move.to_anchors], 1) @ vectors
                )
            on_updates[on_track, turn.step] = 1
            position[on_track] += self._vectors[turn.step]
        # A round's global model holds the steps of all rounds before it.
        on_updates[:, self._steps] += on_globals.sum(1, keepdim=True) - on_globals.cumsum(1)
        on_updates[:, 0] = 1
        return on_updates

    def _move(self, position: Tensor, shares: Tensor, cohort: _Cohort, round_: int) -> "_Move":
        """The cohort's part of this round's step: Σ a·Δ − κ·(x − Σ a·P) for each member."""
        coalitions = shares[:, cohort.clients].any(1).nonzero().flatten()
        shares = shares[coalitions[:, None], cohort.clients]
        evenly = evenly_spaced(len(cohort.rounds), ANCHORS)
        chosen = torch.cat([evenly, (cohort.rounds == round_).nonzero().flatten()]).unique()
        anchors = cohort.rounds[chosen]
        weights, distance = anchor_weights(
            position[coalitions], self._globals[anchors], int((anchors < round_).sum())
        )
        pull = (self._longest_pull[cohort.clients] / distance[:, None]).nan_to_num(0).clamp(max=PULL)
        return _Move(
            coalitions,
            cohort.updates[:, chosen].flatten(),
            (shares[:, :, None] * weights[:, None, :]).flatten(1),
            anchors,
            (shares * pull).sum(1, keepdim=True) * weights,
        )


@dataclass(frozen=True)
class _Move:
    coalitions: Tensor
    updates: Tensor
    on_updates: Tensor
    anchors: Tensor
    to_anchors: Tensor


def anchor_weights(position: Tensor, anchors: Tensor, current: int) -> tuple[Tensor, Tensor]:
    """The a with Σa = 1 that minimises ‖x − Σ a·P‖² + μ·Σ a²·‖x − P‖², and the length ‖x − Σ a·P‖."""
    # Measured from the current round's model, which keeps small distances exact.
    position, anchors = position - anchors[current], anchors - anchors[current]
    along, squared = position @ anchors.T, position.square().sum(1)
    products = anchors @ anchors.T - along[:, :, None] - along[:, None, :] + squared[:, None, None]
    diagonal = products.diagonal(dim1=1, dim2=2).clamp_min(0)
    ridge = _RIDGE * diagonal.mean(1, keepdim=True)
    system = products + torch.diag_embed(LOCALITY * diagonal + torch.where(ridge > 0, ridge, 1))
    weights = torch.linalg.solve(system, torch.ones_like(diagonal))
    weights /= weights.sum(1, keepdim=True)
    weights[squared == 0] = torch.eye(len(anchors), dtype=weights.dtype)[current]
    distance = ((products * weights[:, None, :]).sum(2) * weights).sum(1).clamp_min(0).sqrt()
    return weights, distance
