"""Many ReLU perceptrons on a few blocks of rows, with a row in each lane."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from llvmlite import ir
from torch import Tensor

from fedworth.kernels.program import WIDTH, Array, Program, Shape, Value, lanes, whole

TOGETHER = 6  # sums that are kept in the registers
_PLACE = ir.IntType(32)


def scratch_shapes[Size: (int, str)](
    widths: tuple[int, ...], room: Size, rank: Size
) -> dict[str, tuple[int | Size, ...]]:
    """Of the tensors that each thread needs for itself, with `room` for so many blocks."""
    inputs, units, *later = widths
    return {
        "used": (room, inputs, WIDTH),  # for each block, the inputs that are not 0 in all of its rows
        "places": (room, inputs + 1),  # which those are, and last how many
        "projected": (room, units, rank, WIDTH),
        "hidden": (TOGETHER, units, WIDTH),
        "spare": (2, max(later), WIDTH),
    }


@lru_cache(maxsize=16)
def perceptrons(widths: tuple[int, ...]) -> Callable[[Mapping[str, Tensor]], None]:
    """A program that fills `out` for perceptrons with these `widths`, from the inputs to the outputs.

    A model's first layer is its row of `mixing` times the basis in `weights 0` and `biases 0`. If `mixing`
    has no rows, those are the models' own. If `out` has one output of several, it gets the best class.
    """
    shapes: dict[str, Shape] = {
        "features": ("blocks", WIDTH, widths[0]),
        "mixing": ("mixed", "rank"),  # padded to a multiple of TOGETHER models
        "out": ("models", "outputs", "room", WIDTH),
    }
    for depth in range(len(widths) - 1):
        shapes[f"weights {depth}"] = ("models" if depth else "rank", widths[depth + 1], widths[depth])
        shapes[f"biases {depth}"] = shapes[f"weights {depth}"][:2]
    code = Program(shapes | scratch_shapes(widths, "room", "rank"))
    for block in code.range(code.sizes["blocks"]):
        _gather_used(code, block, widths[0])
    _project(code, *widths[:2])
    for block in code.range(code.sizes["blocks"]):
        for first in code.range(code.sizes["models"], TOGETHER):
            left = code.sub(code.sizes["models"], first)
            count = code.select(code.icmp_signed("<", left, whole(TOGETHER)), left, whole(TOGETHER))
            _fill_hidden(code, block, first, count, widths[1])
            for place in code.range(count):
                model = code.add(first, place)
                outputs = _later_layers(code, model, code.arrays["hidden"][place], widths)
                _hand_over(code, outputs, widths[-1], code.arrays["out"][model].transposed()[block])
    return code.compiled()


def _gather_used(code: Program, block: Value, inputs: int) -> None:
    """Many pixels, counts and one-hot columns are 0 in a whole block."""
    features, used, places = (code.arrays[name][block] for name in ("features", "used", "places"))
    count = [whole(0)]
    with code.loop(inputs, carried=count) as i:
        column = lanes(0)
        for row in range(WIDTH):
            column = code.insert_element(column, features[row][i].load(ir.FloatType()), whole(row))
        used[count[0]].store(column)
        places[count[0]].store(code.trunc(i, _PLACE))
        flags = code.bitcast(code.fcmp_unordered("!=", column, lanes(0)), ir.IntType(WIDTH))
        count[0] = code.add(count[0], code.zext(code.icmp_unsigned("!=", flags, flags.type(0)), i.type))
    places[inputs].store(code.trunc(count[0], _PLACE))


def _project(code: Program, inputs: int, units: int) -> None:
    """The basis does not fit in the cache, so each part of it meets all blocks in turn."""
    for vector in code.range(code.sizes["rank"]):
        for unit, size in _tiles(code, units):
            weights, biases = (code.arrays[name][vector].after(unit) for name in ("weights 0", "biases 0"))
            for block in code.range(code.sizes["blocks"]):
                used, places, projected = (
                    code.arrays[name][block] for name in ("used", "places", "projected")
                )
                sums = [biases[row].repeated() for row in range(size)]
                with code.loop(_place(places[inputs]), carried=sums) as i:
                    _add_terms(sums, weights.transposed()[_place(places[i])], used[i])
                for row, total in enumerate(sums):
                    projected.after(unit)[row][vector].store(total)


def _fill_hidden(code: Program, block: Value, first: Value, count: Value, units: int) -> None:
    """The first layer's outputs for `count` models from the `first` on."""
    projected, hidden = code.arrays["projected"][block], code.arrays["hidden"]
    with code.if_else(code.icmp_signed(">", code.sizes["mixed"], whole(0))) as (if_mixed, otherwise):
        with if_mixed:
            mixing = code.arrays["mixing"].after(first).transposed()
            for unit in code.range(units):
                sums = [lanes(0)] * TOGETHER
                with code.loop(code.sizes["rank"], carried=sums) as vector:
                    _add_terms(sums, mixing[vector], projected[unit][vector])
                for place, total in enumerate(sums):
                    hidden[place][unit].store(_rectified(code, total))
        with otherwise:
            for place in code.range(count):
                for unit in code.range(units):
                    hidden[place][unit].store(_rectified(code, projected[unit].after(first)[place].load()))


def _later_layers(code: Program, model: Value, values: Array, widths: tuple[int, ...]) -> Array:
    for depth in range(1, len(widths) - 1):
        weights, biases = (code.arrays[f"{name} {depth}"][model] for name in ("weights", "biases"))
        out, is_hidden = code.arrays["spare"][depth % 2], depth + 2 < len(widths)
        for unit, size in _tiles(code, widths[depth + 1]):
            sums = [biases.after(unit)[row].repeated() for row in range(size)]
            with code.loop(widths[depth], carried=sums) as i:
                _add_terms(sums, weights.after(unit).transposed()[i], values[i])
            for row, total in enumerate(sums):
                out.after(unit)[row].store(_rectified(code, total) if is_hidden else total)
        values = out
    return values


def _hand_over(code: Program, outputs: Array, classes: int, out: Array) -> None:
    with code.if_else(code.icmp_signed("==", code.sizes["outputs"], whole(classes))) as (if_all, otherwise):
        with if_all:
            for label in code.range(classes):
                out[label].store(outputs[label].load())
        with otherwise:
            out[0].store(_guess(code, outputs, classes))


def _guess(code: Program, outputs: Array, classes: int) -> Value:
    """Each lane's first best class, or NaN if one of its outputs is not finite."""
    state = [lanes(-math.inf), lanes(0), lanes(0), lanes(0)]
    with code.loop(classes, carried=state) as index:
        (best, guess, label, zero_if_finite), own = state, outputs[index].load()
        leads = code.fcmp_ordered(">", own, best)
        state[:] = (
            code.select(leads, own, best),
            code.select(leads, label, guess),
            code.fadd(label, lanes(1)),
            code.add_product(zero_if_finite, lanes(0), own),
        )
    return code.fadd(state[1], state[3])


def _tiles(code: Program, count: int) -> Iterator[tuple[Value, int]]:
    """The starts and sizes of about equal parts of `count`, of at most TOGETHER."""
    size = math.ceil(count / math.ceil(count / TOGETHER))
    rest = count % size
    for start in code.range(count - rest, size):
        yield start, size
    if rest:
        yield whole(count - rest), rest


def _add_terms(sums: list[Value], factors: Array, values: Array) -> None:
    """sums[row] += factors[row] · values"""
    term = values.load()
    sums[:] = [
        values.code.add_product(total, factors[row].repeated(), term) for row, total in enumerate(sums)
    ]


def _rectified(code: Program, values: Value) -> Value:
    """NaN stays NaN."""
    return code.select(code.fcmp_ordered(">", lanes(0), values), lanes(0), values)


def _place(stored: Array) -> Value:
    return stored.code.zext(stored.load(_PLACE), whole(0).type)
