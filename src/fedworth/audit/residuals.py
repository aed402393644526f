"""What is left of each update once earlier global steps are taken out.

Lying close to earlier steps proves nothing: with small steps, honest updates do too. But training
leaves a rest that resembles other clients' and the client's own last one. An echo leaves nothing,
or noise that resembles neither. A likeness is a mean squared cosine, in multiples of what noise gives.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedworth.updates import History
from fedworth.updates.rounds import travelled

_STEPS = 64  # the latest ones, which are taken out
_PEERS = 64  # the latest updates, which a rest is compared with
_NOTHING = 1e-4  # a rest this small a part of its update is rounding


class Update(NamedTuple):
    echoed: float  # the part of its squared length that earlier steps make up; 0 if chance could give it
    has_rest: bool
    peers: int  # other clients to compare with
    to_others: float
    likeness: float  # to the others or to its own last rest, whichever is more
    usual_to_others: float  # the upper quartiles of those two, among the latest updates
    usual: float
    share: float  # of the round's weight


def examine(history: History) -> dict[int, list[Update]]:
    """Each client's updates, but for those that are zero."""
    vectors, level = history.coordinates[:-1], history.coordinates[-1]
    steps = vectors[[index.step for index in history.rounds]]
    path = travelled(history.rounds, vectors)
    dimensions = max(1, history.matrix.dimensions)
    window = min(_STEPS, dimensions // 8)

    examined: dict[int, list[Update]] = defaultdict(list)
    latest = torch.full((len(history.clients),), -1)  # the row of each client's last update
    peers = owners = torch.empty(0, dtype=torch.int64)
    recent = vectors.new_zeros(2, 0)
    for round_, index in enumerate(history.rounds):
        moved = vectors[index.updates].any(1)
        clients, rows = index.clients[moved], index.updates[moved]
        if not len(rows):
            continue
        peers, owners = torch.cat([peers, rows])[-_PEERS:], torch.cat([owners, clients])[-_PEERS:]
        # Anyone can send a constant or a multiple of the model, so those are neither training nor echo.
        trivial = torch.stack([level, vectors[0] + path[round_]])
        earlier = steps[max(0, round_ - window) : round_], steps[: min(1, round_)]
        known = _basis(torch.cat([trivial, *earlier, path[round_, None]]))
        rests, left = _rests(vectors[rows], known)
        echoed = _rests(vectors[rows], _basis(trivial))[1] - left
        echoed *= echoed > (math.sqrt(len(known)) + 4) ** 2 / dimensions * left

        peer_rests, own_rests = (_rests(vectors[some], known)[0] for some in (peers, latest[clients]))
        comparable = (owners != clients[:, None]) & peer_rests.any(1)
        to_others = ((rests @ peer_rests.T).square() * comparable).sum(1) / comparable.sum(1).clamp_min(1)
        to_itself = (rests * own_rests).sum(1).square() * (latest[clients] >= 0)
        likeness = max(1, dimensions - len(known)) * torch.stack([to_others, to_others.maximum(to_itself)])
        latest[clients] = rows

        usual = [0.0, 0.0]
        if round_:  # first updates are alike in a way that later rests are not, so they set no standard
            recent = torch.cat([recent, likeness], 1)[:, -max(8, len(rows)) :]
            usual = recent.quantile(0.75, dim=1, interpolation="higher").tolist()
        shares = index.weights[moved] / index.weights.sum()
        others = (len(owners.unique()) - torch.isin(clients, owners).long()) * comparable.any(1)
        columns = clients, shares, echoed, rests.any(1), others, *likeness
        for client, share, *own in zip(*(column.tolist() for column in columns), strict=True):
            examined[client].append(Update._make([*own, *usual, share]))
    return examined


def _basis(vectors: Tensor) -> Tensor:
    directions, sizes, _ = torch.linalg.svd(normalize(vectors, dim=1, eps=1e-300).T, full_matrices=False)
    basis: Tensor = directions.T[sizes > 1e-6]
    return basis


def _rests(updates: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """What `known` leaves of each update, as a unit vector or zeros, and as a part of its squared length."""
    rests = normalize(updates, dim=1, eps=1e-300)
    rests -= rests @ known.T @ known
    lengths = rests.norm(dim=1, keepdim=True)
    return torch.where(lengths > _NOTHING, rests / lengths, 0), lengths[:, 0].square()
