"""Dual coordinate ascent on one device's subproblem, compiled.

Rows come as (values, columns, starts), as in CSR. `columns` is None for dense rows. Losses, gaps
and improvements are sums over rows, which is n times their part in the objective.
"""

from typing import Any

import numpy as np

from fedworth.crowd.domains import Floats
from fedworth.jit import compiler

_compiled = compiler(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
_LOOKS = 8  # at the estimated gap, in each pass over the rows


@_compiled
def _dot(values: Any, columns: Any, start: int, end: int, model: Floats) -> float:
    total, first = 0.0, np.uint64(start)  # unsigned indices need no check for wrapping around
    for step in range(np.uint64(end - start)):
        place = np.uint64(step)
        total += values[first + place] * model[place if columns is None else columns[first + place]]
    return total


@_compiled
def _add(values: Any, columns: Any, start: int, end: int, scale: float, model: Floats) -> None:
    first = np.uint64(start)
    for step in range(np.uint64(end - start)):
        place = np.uint64(step)
        model[place if columns is None else columns[first + place]] += scale * values[first + place]


@_compiled
def _row_gap(hinge: bool, output: float, label: float, dual: float) -> float:
    """loss(z) + conjugate(−α) + α·z, which is never negative and is 0 at the optimum."""
    if hinge:
        shortfall = 1 - label * output
        return shortfall * ((shortfall > 0) - label * dual)
    return (output - label + dual) ** 2 / 2


@_compiled
def loss_and_gap(
    values: Any, columns: Any, starts: Any, labels: Floats, duals: Floats, model: Floats, hinge: bool
) -> tuple[float, float]:
    loss = gap = 0.0
    for row in range(len(labels)):
        output = _dot(values, columns, starts[row], starts[row + 1], model)
        loss += max(0.0, 1 - labels[row] * output) if hinge else (output - labels[row]) ** 2 / 2
        gap += _row_gap(hinge, output, labels[row], duals[row])
    return loss, gap


@_compiled
def ascend(
    values: Any,
    columns: Any,
    starts: Any,
    labels: Floats,
    duals: Floats,
    model: Floats,
    hinge: bool,
    norms: Floats,
    scale: float,
    theta: float,
    most_passes: int,
    seed: int,
) -> tuple[float, float]:
    """Improve `duals` and `model` in place until gap / (gap + improvement) ≤ θ, which certifies θ.

    `scale` is σ'/(λn), and `norms` are the rows' squared lengths. Returns the certified θ and the
    passes made. The true gap costs a pass, so it is taken only once the rows just visited suggest it.
    """
    rows = len(labels)
    stride = min(rows, max(rows // _LOOKS, 16))
    order, state = np.arange(rows), np.uint64(seed)
    improvement, steps, place = 0.0, 0, 0
    while True:
        sample = 0.0
        for _ in range(stride):
            # One step of a Fisher-Yates shuffle, on Knuth's 64-bit congruential generator.
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            other = place + np.int64((state >> np.uint64(32)) * np.uint64(rows - place) >> np.uint64(32))
            row = order[other]
            order[other] = order[place]
            order[place] = row
            place = place + 1 if place + 1 < rows else 0

            output = _dot(values, columns, starts[row], starts[row + 1], model)
            label, dual, curvature = labels[row], duals[row], scale * norms[row]
            sample += _row_gap(hinge, output, label, dual)
            if hinge:
                slope = label - output
                free = label * (dual + slope / curvature) if curvature > 0 else 1.0
                best = label * min(1.0, max(0.0, free))
            else:
                slope, curvature = label - output - dual, curvature + 1
                best = dual + slope / curvature
            change = best - dual
            if change != 0:
                duals[row] = best
                improvement += change * (slope - curvature * change / 2)
                _add(values, columns, starts[row], starts[row + 1], scale * change, model)
        steps += stride
        spent = steps >= most_passes * rows
        if spent or (1 - theta) * sample * rows / stride <= theta * improvement:
            gap = loss_and_gap(values, columns, starts, labels, duals, model, hinge)[1]
            certified = gap / (gap + max(improvement, 0.0)) if gap > 0 else 0.0
            if spent or certified <= theta:
                return certified, steps / rows
