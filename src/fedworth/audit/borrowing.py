"""Solo models that were made from one of the federation's models.

Lying close to one proves nothing, since members with like data learn like things. A solo model is
borrowed if it adds no training to a global model, or if it holds the other members' part of one.
"""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from fedworth.audit.matching import basis, beats_chance, match, match_by_layer, unit, without
from fedworth.audit.sample import Sample, Vectors
from fedworth.updates.rounds import evenly_spaced

_EXACT = 1e-8  # of a squared length: what rounding leaves of a copy
_OWN, _OTHERS = 16, 16  # updates and solo models to compare with


class Borrowed(NamedTuple):
    client: int
    round: int  # after which the global model was made
    likeness: float  # the part of the solo model's change that this model's change explains
    usual: float | None  # the same for the other solo models


def borrowed_solos(sample: Sample, shares: Vectors, visible: list[bool]) -> Iterator[Borrowed]:
    """`shares` has each client's part of all weight, and `visible` whether all its updates are known."""
    plain = basis(sample.models[:1])  # so that scaling a whole model hides nothing
    changes = without(sample.models[1:] - sample.models[0], plain)
    solos = {client: without(solo, plain) for client, solo in sample.solos.items() if solo.any()}
    directions = unit(changes)
    likenesses = {client: np.square((directions @ unit(solo)).clip(0)) for client, solo in solos.items()}
    best = {client: float(found.max()) for client, found in likenesses.items()}
    for client, solo in solos.items():
        nearest, others = int(likenesses[client].argmax()), [b for c, b in best.items() if c != client]
        if best[client] < 0.4 or shares[client] > 0.99:
            continue
        sent = sample[list(sample.sent.get(client, {}).values())]
        own = without(np.concatenate([sent[evenly_spaced(len(sent), _OWN).numpy()], [sent.sum(0)]]), plain)
        # How many times nearer it lies to a global model than the others do.
        nearer = (1 - median(others)) / max(1 - best[client], _EXACT) if others else 0
        if not sample.is_roomy:
            found = shares[client] < 0.5 and (nearer > 100 or best[client] > 1 - _EXACT)
        else:
            peers = np.reshape([s for c, s in solos.items() if c != client][:_OTHERS], (-1, len(solo)))
            peers, change = np.concatenate([own, peers]), changes[nearest]
            # An honest run under privacy noise is a good model plus noise too, but further off than others.
            suspect = best[client] > 0.9 or nearer > (1 if visible[client] else 3)
            found = (
                best[client] > 1 - _EXACT
                or (visible[client] and nearer > 3 and _holds_others_part(solo, changes, own))
                or (suspect and _adds_only_noise(sample, solo, change, peers))
            )
        # Where the others sent nothing, the global model is this client's own work.
        if found and np.linalg.norm(without(directions[nearest], basis(own[-1:]))) > 1e-3:
            yield Borrowed(client, nearest, best[client], median(others) if others else None)


def _adds_only_noise(sample: Sample, solo: Vectors, change: Vectors, peers: Vectors) -> bool:
    """The test of training, on what is left of a solo model once a global one is taken out."""
    known = basis(np.stack([sample.models[0], change]))
    steps = [sample.rounds[at].step for at in evenly_spaced(len(sample.rounds), _OWN).tolist()]
    others = np.concatenate([peers, sample[steps]])
    rest, theirs = without(solo, known), without(others, known)
    theirs = theirs[np.square(theirs).sum(1) > _EXACT * np.square(others).sum(1)]
    whole = match(rest, theirs, 1 - len(known) / sample.width)
    return not (beats_chance([whole], 1) or beats_chance([match_by_layer(rest, others, sample.layers)], 1))


def _holds_others_part(solo: Vectors, changes: Vectors, own: Vectors) -> bool:
    """Whether, its own updates aside, it is mostly a global model, and holds that at full strength."""
    known = basis(own)
    parts = without(changes, known)
    cosines = unit(parts) @ unit(without(solo, known))
    change, part = changes[cosines.argmax()], parts[cosines.argmax()]
    at_full_strength = (solo @ part) * (change @ change) > 0.8 * (solo @ change) * (part @ part)
    return bool(cosines.max() > 0.7**0.5 and at_full_strength)
