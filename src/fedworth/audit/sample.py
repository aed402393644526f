"""The part of a run that the audit looks at: the same few thousand parameters of every model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedworth.run.states import State
from fedworth.updates import History, UpdateMatrix
from fedworth.updates.rounds import RoundIndex, sent_rows

Vectors = NDArray[np.float64]

_WIDTH, _LEAST_WIDTH = 4096, 1024
_NUMBERS = 2**26  # in the whole sample, unless that would make it narrower than the least


@dataclass(frozen=True)
class Sample:
    """Clients are named by their places in `run.clients`, and rounds by theirs in `rounds`."""

    rows: NDArray[np.floating]  # of the update matrix
    moved: NDArray[np.bool_]  # whether a row is other than zero anywhere, inside the sample or not
    rounds: list[RoundIndex]
    layers: list[tuple[int, int]]  # the shapes of the blocks that make up a row
    solos: Mapping[int, Vectors]  # each solo model less the initial one

    @classmethod
    def of(cls, history: History) -> Self:
        run, columns = history.run, chosen_columns(history.matrix)
        rows, moved = _read(history.matrix, columns)
        solos = {
            place: _picked(run.solo_model(client), columns) - rows[0]
            for place, client in enumerate(history.clients)
            if client in run.solos
        }
        return cls(rows, moved, history.rounds, [(len(c), c.shape[1]) for c in columns.values()], solos)

    def __getitem__(self, rows: list[int]) -> Vectors:
        return self.rows[rows].astype(np.float64)

    @cached_property
    def width(self) -> int:
        """How many of the parameters ever moved."""
        return int(self.rows[1:].any(0).sum())

    @property
    def can_be_judged(self) -> bool:
        """In fewer parameters, a few earlier steps explain any update."""
        return self.width >= 12

    @property
    def is_roomy(self) -> bool:
        """In fewer parameters, honest updates too can match each other no better than chance."""
        return self.width >= 256

    @cached_property
    def sent(self) -> dict[int, dict[int, int]]:
        """For each client, the rows of its updates that are not zero, by round."""
        return {
            client: {round_: row for round_, row in rows.items() if self.moved[row]}
            for client, rows in sent_rows(self.rounds).items()
        }

    @cached_property
    def models(self) -> Vectors:
        """The global model before each round, and after the last."""
        return self[[0, *(index.step for index in self.rounds)]].cumsum(0)


def chosen_columns(matrix: UpdateMatrix) -> State:
    """For each tensor, the flat places of some rows × columns. Small layers get as many as large ones."""
    generator, chosen = np.random.default_rng(0), State()
    room = min(_WIDTH, max(_LEAST_WIDTH, _NUMBERS // matrix.rows))
    shapes = {key: shape for key, shape in matrix.shapes.items() if shape.numel()}
    for key in sorted(shapes, key=lambda key: (shapes[key].numel(), key)):
        quota = max(1, room // (len(shapes) - len(chosen)))
        height = shapes[key][0] if len(shapes[key]) > 1 else 1
        width = shapes[key].numel() // height
        high = min(height, max(math.isqrt(quota), quota // width))
        rows = np.sort(generator.choice(height, high, replace=False))
        columns = np.sort(generator.choice(width, min(width, quota // high), replace=False))
        chosen[key] = torch.from_numpy(rows[:, None] * width + columns)
        room -= chosen[key].numel()
    return {key: chosen[key] for key in shapes}


def _read(matrix: UpdateMatrix, columns: State) -> tuple[NDArray[np.floating], NDArray[np.bool_]]:
    parts, moved = [torch.empty(matrix.rows, 0)], torch.zeros(matrix.rows, dtype=torch.bool)
    for key, cut, vectors in matrix.blocks(list(columns)):
        places = columns[key].flatten() - (cut.start or 0)
        parts.append(vectors[:, places[(places >= 0) & (places < vectors.shape[1])]])
        moved |= parts[-1].any(1)
        moved[~moved] = vectors[~moved].any(1)
    return _bounded(torch.cat(parts, 1)).numpy(), moved.numpy()


def _picked(state: State, columns: State) -> Vectors:
    parts = [state[key].flatten()[places.flatten()].double() for key, places in columns.items()]
    return _bounded(torch.cat([torch.empty(0, dtype=torch.float64), *parts])).numpy()


def _bounded(numbers: torch.Tensor) -> torch.Tensor:
    """So that no sum of squares overflows, whatever a member sent."""
    most = torch.finfo(torch.float32).max
    return numbers.nan_to_num_().clamp_(-most, most)
