"""Clients who send earlier global steps back, scaled or with noise added.

Lying close to earlier steps proves nothing: with small steps, honest updates do too. What tells is
the rest of an update, once those steps are taken out. Training leaves a rest that resembles other
clients' and the client's own earlier ones. An echo leaves nothing, or noise that resembles neither.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedworth.games.recorded import RecordedGame
from fedworth.results import Sign

_STEPS = 64  # the latest ones, which are taken out
_PEERS = 64  # the latest updates, which a rest is compared with
_NOTHING = 1e-4  # a rest this small a part of its update is rounding
# Likeness is a mean squared cosine, in multiples of what noise would give.
_TELLING = 16  # below this for most clients, the run cannot tell training from noise
_CLEAR = 30  # above this, a rest is training however alike the others are


class _Update(NamedTuple):
    echoed: float  # the part of its squared length that earlier steps account for
    is_echo: bool
    is_own: bool  # it shows training
    share: float  # of the round's weight


def echoes(game: RecordedGame) -> Iterator[Sign]:
    for client, updates in _judged(game).items():
        found, own = [update for update in updates if update.is_echo], sum(u.is_own for u in updates)
        if 2 * len(found) < len(updates) or len(found) <= own or game.evidence.untrained[client]:
            continue
        # Whoever trained and holds most of the weight made those steps.
        if own and median(update.share for update in updates) > 0.5:
            continue
        yield Sign(
            client=game.clients[client],
            kind="echo",
            evidence=f"echoed earlier global steps in {len(found)} of its {len(updates)} updates: those steps "
            f"make up {median(update.echoed for update in found):.1%} of each, and the rest shows no training.",
            no_training=True,
        )


def _judged(game: RecordedGame) -> dict[int, list[_Update]]:
    """Each client's updates, but for those that are zero."""
    vectors, level = game.coordinates[:-1], game.coordinates[-1]
    steps = vectors[[turn.step for turn in game.turns]]
    travelled = steps.cumsum(0) - steps
    # A sketch has chance likenesses of its own.
    sketched = len(game.coordinates) != vectors.shape[1] < game.span.parameters
    dimensions = 1 / (1 / max(1, game.span.parameters) + sketched / max(1, vectors.shape[1]))
    window = min(_STEPS, int(dimensions / 8))

    judged: dict[int, list[_Update]] = defaultdict(list)
    latest = torch.full((len(game.clients),), -1)  # the row of each client's last update
    peers = owners = torch.empty(0, dtype=torch.int64)
    recent = vectors.new_empty(0)
    for round_, turn in enumerate(game.turns):
        moved = vectors[turn.updates].any(1)
        clients, rows, shares = turn.clients[moved], turn.updates[moved], turn.weights / turn.weights.sum()
        if not len(rows):
            continue
        peers, owners = torch.cat([peers, rows])[-_PEERS:], torch.cat([owners, clients])[-_PEERS:]
        earlier = steps[max(0, round_ - window) : round_], steps[: min(1, round_)], travelled[round_, None]
        known = _basis(torch.cat([*earlier, vectors[:1], level[None]]))
        free = max(1, dimensions - len(known))

        rests, echoed = _rests(vectors[rows], known)
        peer_rests, own_rests = (_rests(vectors[some], known)[0] for some in (peers, latest[clients]))
        comparable = (owners != clients[:, None]) & peer_rests.any(1)
        to_others = ((rests @ peer_rests.T).square() * comparable).sum(1) / comparable.sum(1).clamp_min(1)
        to_itself = (rests * own_rests).sum(1).square() * (latest[clients] >= 0)
        likeness = free * torch.maximum(to_others, to_itself)
        latest[clients] = rows

        # First updates are alike in a way that later rests are not, so they set no standard.
        recent = torch.cat([recent, likeness])[-max(8, len(rows)) :] if round_ else recent
        usual = float(recent.quantile(0.75, interpolation="higher")) if len(recent) else 0
        by_chance = (math.sqrt(len(known)) + 4) ** 2 / dimensions
        is_own = likeness >= min(_CLEAR, math.sqrt(max(usual, _TELLING)))
        is_echo = ~is_own & (echoed > by_chance) & (usual > _TELLING) & (round_ > 0)
        for client, *update in zip(
            *(column.tolist() for column in (clients, echoed, is_echo, is_own, shares[moved])), strict=True
        ):
            judged[client].append(_Update(*update))
    return judged


def _basis(vectors: Tensor) -> Tensor:
    _, sizes, directions = torch.linalg.svd(normalize(vectors, dim=1, eps=1e-300), full_matrices=False)
    basis: Tensor = directions[sizes > 1e-6]
    return basis


def _rests(updates: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """What `known` leaves of each update, as a unit vector or zeros, and the part that it accounts for."""
    rests = normalize(updates, dim=1, eps=1e-300)
    rests -= rests @ known.T @ known
    lengths = rests.norm(dim=1, keepdim=True)
    return torch.where(lengths > _NOTHING, rests / lengths, 0), 1 - lengths[:, 0].square()
