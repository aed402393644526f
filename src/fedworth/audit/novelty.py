"""What is new in one update, and how much of that the other members found too."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedworth.audit.matching import (
    Match,
    basis,
    explained,
    lengths,
    match,
    match_by_layer,
    rising_fit,
    without,
)
from fedworth.audit.sample import Sample, Vectors

_STEPS, _OWN, _OTHERS = 32, 16, 32  # the latest global steps, own updates and others' updates
_FEWEST_TO_RESHAPE = 32  # numbers in an average layer: fewer could be reshaped into anything
_ROUNDING = 2e-7  # of a model's length: more than float32 leaves


class Novelty(NamedTuple):
    size: float  # of the new part, in multiples of rounding
    whole: Match
    by_layer: Match  # left out where `whole` is beyond doubt
    within: Match  # of half of each layer's rows with the other half, for a first update that needs it
    echoed: float  # the part of the update that earlier global steps explain
    repeated: float  # and that the client's own earlier updates explain
    is_signs: bool  # all its numbers have one size, as after one step of Adam, so it may well repeat

    @property
    def is_echo_like(self) -> bool:
        """Honest small steps are close to global steps too, but closer still to their own."""
        return self.echoed > max(0.5, self.repeated)

    @property
    def keeps_its_course(self) -> bool:
        return self.repeated > max(0.5, self.echoed)


def novelty(sample: Sample, client: int, round_: int) -> Novelty:
    """Take out all that the client could have sent without data, and compare the rest with the others'."""
    rows, model = sample.sent[client], sample.models[round_]
    update = sample[[rows[round_]]][0]
    room = max(2, sample.width // 16)  # in a small model, a few vectors would explain anything
    steps = sample[[index.step for index in sample.rounds[:round_]][-min(_STEPS, room) :]]
    own = sample[[row for when, row in rows.items() if when < round_][-min(_OWN, room - 1) :]]
    plain = np.stack([np.ones_like(model), model, sample.models[0]][: 1 + room // 2])
    # The latest steps count layer by layer, as a cheat may scale them.
    apart = max(
        room > len(sample.layers), min(room // 2, max(_STEPS, len(sample.layers))) // len(sample.layers)
    )
    known = basis(np.concatenate([plain, steps, own, _layers_apart(steps[::-1][:apart], sample.layers)]))
    new, echoed = without(update, known), explained(update, steps)
    if sample.is_roomy and len(steps) and sample.width > _FEWEST_TO_RESHAPE * len(sample.layers):
        rest = _beyond_reshaping(steps[-1], update, sample.layers, float(new @ new) / 2)
        if rest is not None:
            new, echoed = without(rest, known), 1 - float(rest @ rest / (update @ update))

    others = sample[list(islice(_latest_of_others(sample, client, round_), min(_OTHERS, room + 1)))]
    theirs = without(others, known)
    size = float(_in_roundings(new, update, model))
    new *= size > 1
    whole = match(new, theirs[_in_roundings(theirs, others, model) > 1], 1 - len(known) / sample.width)
    by_layer = match_by_layer(new, others, sample.layers) if whole.deviations < 10 else Match()
    needs_more = not len(own) and echoed < 0.5 and max(whole.deviations, by_layer.deviations) < 10
    within = _match_within(new, sample.layers) if needs_more else Match()
    index = sample.rounds[round_]
    leads = 2 * index.weights[index.clients == client].sum() > index.weights.sum()
    # The steps are mostly the own work of a client that has led from the start.
    echoed = 0 if leads and 0 in rows and size > 1 else echoed
    is_signs = explained(update, np.sign(update[None])) > 0.99
    return Novelty(size, whole, by_layer, within, echoed, explained(update, own), is_signs)


def _in_roundings(parts: Vectors, updates: Vectors, model: Vectors) -> Vectors:
    """The length of a part of each update, over what rounding leaves in that update."""
    rounding = _ROUNDING * (lengths(model) + lengths(updates))
    sizes: Vectors = lengths(parts) / np.maximum(rounding, 1e-300)
    return sizes


def _places(layers: list[tuple[int, int]]) -> list[NDArray[np.intp]]:
    ends = np.cumsum([height * width for height, width in layers])
    return np.split(np.arange(ends[-1]), ends[:-1])


def _layers_apart(vectors: Vectors, layers: list[tuple[int, int]]) -> Vectors:
    """Each vector once for each layer, with zeros in the other layers."""
    apart = np.zeros((len(vectors), len(layers), vectors.shape[1]))
    for number, layer in enumerate(_places(layers)):
        apart[:, number, layer] = vectors[:, layer]
    return apart.reshape(-1, vectors.shape[1])


def _match_within(new: Vectors, layers: list[tuple[int, int]]) -> Match:
    centred = np.concatenate([new[layer] - new[layer].mean() for layer in _places(layers)])
    odd = np.concatenate([np.repeat(np.arange(height) % 2, width) for height, width in layers])
    return match_by_layer(centred * odd, (centred * (1 - odd))[None], layers)


def _beyond_reshaping(
    step: Vectors, update: Vectors, layers: list[tuple[int, int]], limit: float
) -> Vectors | None:
    """What is left of `update` after the best clipping, rounding or thinning out of each layer of `step`.

    None unless its squared length is below `limit`.
    """
    places = _places(layers)
    order = np.concatenate([layer[step[layer].argsort()] for layer in places])
    fitted = rising_fit(update[order], np.repeat(np.arange(len(places)), [*map(len, places)]), limit)
    if fitted is None:
        return None
    rest = update.copy()
    rest[order] -= fitted
    return rest


def _latest_of_others(sample: Sample, client: int, round_: int) -> Iterator[int]:
    """Never of a later round: those react to a cheat's noise, and so come to resemble it."""
    for index in sample.rounds[round_::-1]:
        for other, row in zip(index.clients.tolist(), index.updates.tolist(), strict=True):
            if other != client and sample.moved[row]:
                yield row
