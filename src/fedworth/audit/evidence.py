"""Whether a client's updates show training, judged from the updates alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedworth.audit.structure import ROUNDING, can_show_structure, is_structured
from fedworth.updates import History
from fedworth.updates.rounds import evenly_spaced, sent_rows, travelled

ROOMY = 256  # in fewer parameters than this, training and noise point in much the same directions
_FAINT = 0.1
_HONEST = 0.2  # a cosine that honest clients nearly always pass
_STEADY = 0.5
_SUSPECTS_AT_ONCE = 8
_EXAMINED = 16  # updates of each client
_COMPARED = 1024  # updates of the others


@dataclass(frozen=True)
class Evidence:
    """One flag for each client. Where the run cannot tell, a client has neither."""

    trained: Tensor
    untrained: Tensor


def weigh_evidence(history: History) -> Evidence:
    """Training shows as a likeness to other clients' updates that chance would not give.

    Only updates of the same or earlier rounds are compared: later ones react to noise, and so
    come to resemble it.
    """
    rounds, matrix, clients = history.rounds, history.matrix, len(history.clients)
    vectors, level, rows_of = history.coordinates[:-1], history.coordinates[-1], sent_rows(rounds)
    models = vectors[0] + travelled(rounds, vectors)
    everyones = torch.cat([index.updates for index in rounds])
    sample = evenly_spaced(len(everyones), _COMPARED)
    directions = normalize(vectors[everyones[sample]], dim=1, eps=1e-300)
    owners = torch.cat([index.clients for index in rounds])[sample]
    dates = torch.cat([torch.full_like(index.clients, round_) for round_, index in enumerate(rounds)])[sample]

    # Six standard deviations of the cosine with a random direction, by Fisher's transformation.
    chance = math.tanh(6 / math.sqrt(max(1, matrix.dimensions)))
    likeness, sent = torch.zeros(clients, dtype=torch.float64), torch.zeros(clients)
    steady, empty, compared = torch.zeros(3, clients, dtype=torch.bool)
    for client, rows in rows_of.items():
        when = torch.tensor(list(rows))[evenly_spaced(len(rows), _EXAMINED)]
        updates = vectors[[rows[round_] for round_ in when.tolist()]]
        news = _news(updates, models[when], level)
        comparable = (owners != client) & (dates <= when[:, None])
        likeness[client] = ((news @ directions.T).abs() * comparable).max()
        compared[client] = comparable.any()
        steady[client], empty[client], sent[client] = (
            bool(likeness[client] > chance) or _is_steady(updates, models[when], level),
            not news.any(),
            len(rows),
        )

    # In a small model chance is high, so a faint likeness will do for a client that is steady too.
    trained = (likeness > chance) | (steady & (likeness > _FAINT))
    if not trained.any():  # nobody to compare with
        return Evidence(steady, empty)
    noise = ~trained & ~steady & compared & ((likeness <= _HONEST) | (sent > 2))
    noise &= matrix.dimensions >= ROOMY or any(map(can_show_structure, matrix.shapes.values()))
    # A client whose classes nobody else holds resembles nobody either.
    for suspects in (noise & ~empty).nonzero().flatten().split(_SUSPECTS_AT_ONCE):
        firsts = [_first_sizeable(rows_of[client], vectors) for client in suspects.tolist()]
        noise[suspects] = ~is_structured(matrix, rounds, firsts)
    return Evidence(trained, noise | (empty & ~steady))


def _first_sizeable(rows: dict[int, int], vectors: Tensor) -> tuple[int, int]:
    """An early update's round and row. Later, the model itself holds the client's noise."""
    lengths = vectors[list(rows.values())].norm(dim=1)
    return list(rows.items())[int((lengths >= lengths.max() / 2).nonzero()[0])]


def _news(updates: Tensor, models: Tensor, level: Tensor) -> Tensor:
    """What is new in each update, as a unit vector, or zeros if nothing is.

    Anyone can send a constant, a multiple of the model, or an earlier update again. All three can
    line up with honest updates, so they are taken out.
    """
    known, news = normalize(level, dim=0)[None], []
    for update, model in zip(updates, models, strict=True):
        for vector in (model, update):
            rest = vector - known @ vector @ known
            rest -= known @ rest @ known
            is_new = rest.norm() > ROUNDING * (vector.norm() + model.norm() / 100)
            known = torch.cat([known, normalize(rest, dim=0, eps=1e-300)[None] * is_new])
        news.append(known[-1])
    return torch.stack(news)


def _is_steady(updates: Tensor, models: Tensor, level: Tensor) -> bool:
    """Honest updates follow on from each other, though never exactly. Noise does neither."""
    directions = torch.cat(
        [_news(update[None], model[None], level) for update, model in zip(updates, models, strict=True)]
    )
    agreement = (directions[1:] * directions[:-1]).sum(1)
    return len(agreement) > 0 and bool(agreement.mean() > _STEADY and _news(updates, models, level)[1:].any())
