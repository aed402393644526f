"""Whether a layer's update has the structure of a gradient, which noise lacks."""

import torch
from torch import Tensor

from fedworth.updates import UpdateMatrix
from fedworth.updates.rounds import RoundIndex, rows_of_global

ROUNDING = 1e-5  # what float32 leaves of a vector that was taken out
_STANDS_OUT = 1.3
_LARGEST_LAYER = 2**22


def can_show_structure(shape: torch.Size) -> bool:
    """Whether a single direction in a layer of this shape would stand well clear of noise."""
    return len(shape) > 1 and shape[0] ** -0.5 + shape[1:].numel() ** -0.5 < 0.6


def is_structured(matrix: UpdateMatrix, rounds: list[RoundIndex], updates: list[tuple[int, int]]) -> Tensor:
    """For each (round, row): does a layer's update have a direction that stands out, as gradients do?

    The largest singular value of m × n noise is close to (√m + √n) times its spread.
    """
    rows = torch.zeros(2, len(updates), matrix.rows)
    for place, (round_, row) in enumerate(updates):
        rows[0, place, row] = 1
        rows[1, place, rows_of_global(rounds, round_)] = 1
    layers = [
        key for key, shape in matrix.shapes.items() if len(shape) > 1 and shape.numel() <= _LARGEST_LAYER
    ]
    found = torch.zeros(len(updates), dtype=torch.bool)
    for stack in matrix.combine(rows.flatten(0, 1), layers[:2] + layers[2:][-2:]).values() if updates else ():
        both = stack.flatten(2)[:, :256, :1024].double()
        update, model = (both - both.mean((1, 2), keepdim=True)).chunk(2)
        along = (update * model).sum((1, 2), keepdim=True) / model.square().sum(
            (1, 2), keepdim=True
        ).clamp_min(1e-300)
        rest = update - along * model
        spread = rest.square().mean((1, 2)).sqrt()
        edge = spread * sum(size**0.5 for size in rest.shape[1:])
        is_real = spread > ROUNDING * model.square().mean((1, 2)).sqrt()
        found |= is_real & (torch.linalg.matrix_norm(rest, ord=2) > _STANDS_OUT * edge)
    return found
