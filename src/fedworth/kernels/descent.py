"""SGD on a ReLU perceptron, compiled.

A layer is one array [inputs + 1, outputs] whose last row is the bias, with both sizes padded to
whole lanes. Rows go four at a time, and an input that is 0 in all four is skipped: most pixels
and half of all ReLU units are.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedworth.kernels.simd import WIDTH, add_multiple, compiled, load, nonzero_bits, store, trailing_zeros

Matrix = NDArray[np.float32]
Indices = NDArray[np.int64]


@compiled
def _in_use(x: Matrix, a: int, b: int, c: int, d: int, start: int) -> np.uint64:
    first = nonzero_bits(load(x, a, start)) | nonzero_bits(load(x, b, start))
    return np.uint64(first | nonzero_bits(load(x, c, start)) | nonzero_bits(load(x, d, start)))


@compiled
def _multiply(x: Matrix, rows: Indices, layer: Matrix, out: Matrix) -> None:
    """out = x[rows] · weights + bias"""
    for at in range(0, len(rows), 4):
        a, b, c, d = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        for unit in range(0, layer.shape[1], WIDTH):
            ya = yb = yc = yd = load(layer, x.shape[1], unit)
            for start in range(0, x.shape[1], WIDTH):
                bits = _in_use(x, a, b, c, d, start)
                while bits:
                    i = np.uint64(start) + trailing_zeros(bits)
                    bits &= bits - np.uint64(1)
                    weights = load(layer, i, unit)
                    ya, yb = add_multiple(ya, xa[i], weights), add_multiple(yb, xb[i], weights)
                    yc, yd = add_multiple(yc, xc[i], weights), add_multiple(yd, xd[i], weights)
            for offset, lanes in enumerate((ya, yb, yc, yd)):
                store(out, at + offset, unit, lanes)


@compiled
def _update(x: Matrix, rows: Indices, layer: Matrix, steps: Matrix) -> None:
    """weights += x[rows]ᵀ · steps, and bias += Σ steps"""
    for at in range(0, len(rows), 4):
        a, b, c, d = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        for unit in range(0, layer.shape[1], WIDTH):
            sa, sb = load(steps, at, unit), load(steps, at + 1, unit)
            sc, sd = load(steps, at + 2, unit), load(steps, at + 3, unit)
            for start in range(0, x.shape[1], WIDTH):
                bits = _in_use(x, a, b, c, d, start)
                while bits:
                    i = np.uint64(start) + trailing_zeros(bits)
                    bits &= bits - np.uint64(1)
                    weights = add_multiple(add_multiple(load(layer, i, unit), xa[i], sa), xb[i], sb)
                    store(layer, i, unit, add_multiple(add_multiple(weights, xc[i], sc), xd[i], sd))
            bias = load(layer, x.shape[1], unit)
            for lanes in (sa, sb, sc, sd):
                bias = add_multiple(bias, 1, lanes)
            store(layer, x.shape[1], unit, bias)


@compiled
def _descent(logits: Matrix, labels: Indices, classes: int, rate: float, steps: Matrix) -> None:
    """−rate times the gradient of the mean cross-entropy. Rows past the labels are padding."""
    steps[:] = 0
    for row in range(len(labels)):
        top, total = logits[row, :classes].max(), np.float32(0)
        for label in range(classes):
            # The floor keeps out subnormal numbers, which are slow.
            steps[row, label] = math.exp(max(logits[row, label] - top, np.float32(-50)))
            total += steps[row, label]
        for label in range(classes):
            steps[row, label] *= np.float32(-rate / len(labels)) / total
        steps[row, labels[row]] += np.float32(rate / len(labels))


@compiled
def _learn(
    x: Matrix,
    rows: Indices,
    labels: Indices,
    layers: list[Matrix],
    widths: tuple[int, ...],
    rate: float,
    scratch: tuple[tuple[Matrix, ...], ...],
) -> None:
    """One minibatch."""
    values, steps, flipped = scratch
    in_order, last = np.arange(len(rows)), len(layers) - 1
    for depth in range(len(layers)):
        _multiply(
            values[depth - 1] if depth else x, in_order if depth else rows, layers[depth], values[depth]
        )
        if depth < last:
            hidden = values[depth].ravel()
            for i in range(len(hidden)):
                hidden[i] = max(hidden[i], np.float32(0))
    _descent(values[last], labels, widths[last], rate, steps[last])
    for depth in range(last, 0, -1):
        layer, transposed = layers[depth], flipped[depth]
        for unit in range(widths[depth]):
            for i in range(widths[depth - 1]):
                transposed[unit, i] = layer[i, unit]
        _multiply(steps[depth], in_order, transposed, steps[depth - 1])
        back, hidden = steps[depth - 1].ravel(), values[depth - 1].ravel()
        for i in range(len(back)):
            back[i] = back[i] if hidden[i] > 0 else 0
        _update(values[depth - 1], in_order, layer, steps[depth])
    _update(x, rows, layers[0], steps[0])


@compiled
def train_epoch(
    x: Matrix,
    labels: Indices,
    order: Indices,
    batch: int,
    models: tuple[NDArray[np.float32], ...],
    widths: tuple[int, ...],
    rate: float,
    scratch: tuple[tuple[Matrix, ...], ...],
) -> None:
    """Train a few models, in place, each minibatch in turn while it is in the cache."""
    for start in range(0, len(order), batch):
        taken = order[start : start + batch]
        rows = np.full((len(taken) + 3) // 4 * 4, taken[0])
        rows[: len(taken)] = taken
        for model in range(len(models[0])):
            _learn(x, rows, labels[taken], [stack[model] for stack in models], widths, rate, scratch)
