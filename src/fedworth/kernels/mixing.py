"""Many ReLU perceptrons on one block of rows, with a row in each lane.

A layer is [outputs, inputs + 1], with the bias last and the outputs padded to fours.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.kernels.simd import WIDTH, add_multiple, compiled, load, repeated, store, where_above

Floats = NDArray[np.float32]
TOGETHER = 16  # models whose first layers are mixed while the basis is in the cache


@compiled
def _four_sums(factors: Floats, at: int, values: Floats, start: int, count: int) -> tuple[Any, Any, Any, Any]:
    """factors[at : at + 4, :count] · values[start : start + count]"""
    fa, fb, fc, fd = factors[at], factors[at + 1], factors[at + 2], factors[at + 3]
    a = b = c = d = repeated(0)
    for i in range(np.uint64(count)):
        lanes = load(values, np.uint64(start) + i, 0)
        a, b = add_multiple(a, fa[i], lanes), add_multiple(b, fb[i], lanes)
        c, d = add_multiple(c, fc[i], lanes), add_multiple(d, fd[i], lanes)
    return a, b, c, d


@compiled
def _apply(layer: Floats, values: Floats, start: int, out: Floats, relu: bool) -> None:
    for unit in range(0, len(layer), 4):
        for offset, lanes in enumerate(_four_sums(layer, unit, values, start, layer.shape[1])):
            store(out, unit + offset, 0, _rectified(lanes) if relu else lanes)


@compiled
def _guess(values: Floats, classes: int) -> None:
    """Put each lane's first best class in row 0, or NaN if one of its outputs is not finite."""
    best = load(values, 0, 0)
    guess, zero_if_finite = repeated(0), add_multiple(repeated(0), 0, best)
    for label in range(1, classes):
        lanes = load(values, label, 0)
        guess, best = where_above(lanes, best, repeated(label), guess), where_above(lanes, best, lanes, best)
        zero_if_finite = add_multiple(zero_if_finite, 0, lanes)
    store(values, 0, 0, add_multiple(guess, 1, zero_if_finite))


@compiled
def _rectified(lanes: Any) -> Any:
    return where_above(repeated(0), lanes, repeated(0), lanes)


@compiled
def outputs(
    features: Floats,
    basis: Floats,
    mixing: Floats,
    layers: tuple[Floats, ...],
    scratch: tuple[Floats, ...],
    classes: int,
    out: Floats,
) -> None:
    """Fill `out`, [models, outputs, rows], for at most WIDTH rows of `features`, [rows, inputs].

    `basis` is a layer with the outputs [units · rank], `mixing` is [models padded to TOGETHER, rank],
    and each of `layers` is stacked over the models. With `classes`, the one output is the best of them.
    """
    inputs, projected, hidden, spare = scratch[0], scratch[1], scratch[2], (scratch[3], scratch[4])
    for row in range(len(features)):
        for i in range(features.shape[1]):
            inputs[i, row] = features[row, i]
    _apply(basis, inputs, 0, projected, False)

    rank, height = mixing.shape[1], len(hidden) // TOGETHER  # the units, and a row of ones
    for first in range(0, len(out), TOGETHER):
        for unit in range(height - 1):
            for model in range(0, TOGETHER, 4):
                for offset, lanes in enumerate(
                    _four_sums(mixing, first + model, projected, unit * rank, rank)
                ):
                    store(hidden, (model + offset) * height + unit, 0, _rectified(lanes))
        for model in range(first, min(first + TOGETHER, len(out))):
            values, start = hidden, (model - first) * height
            for depth in range(len(layers)):
                is_hidden = depth + 1 < len(layers)
                _apply(layers[depth][model], values, start, spare[depth % 2], is_hidden)
                values, start = spare[depth % 2], 0
                if is_hidden:
                    values[layers[depth + 1].shape[2] - 1] = 1
            if classes:
                _guess(values, classes)
            for output in range(out.shape[1]):
                if len(features) == WIDTH:
                    store(out[model], output, 0, load(values, output, 0))
                else:
                    out[model, output] = values[output, : len(features)]
