"""Vectors in parameter space that need not fit in memory."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth.run.states import State

IN_MEMORY_BYTES = 2**29  # a matrix this small is read once and kept
BLOCK_NUMBERS = 2**24  # read at once from a larger one
EXACT_ROWS = 1000  # past this, inner products come from a sketch
SKETCH_WIDTH = 4096


class Block(NamedTuple):
    key: str
    columns: slice  # of the flattened tensor
    vectors: Tensor  # [rows, columns]


class UpdateMatrix(ABC):
    """`rows` vectors, each shaped like a state dict. Row 0 is the initial model."""

    def __init__(self, rows: int, shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> None:
        self.rows, self.shapes, self.dtype = rows, dict(shapes), dtype
        self.parameters = sum(shape.numel() for shape in shapes.values())
        self.fits = rows * self.parameters * dtype.itemsize <= IN_MEMORY_BYTES

    @property
    def dimensions(self) -> int:
        """As `coordinates` show them, random vectors line up as they would in this many dimensions."""
        return self.parameters if self.rows <= EXACT_ROWS else min(self.parameters, SKETCH_WIDTH)

    @abstractmethod
    def blocks(self, keys: Sequence[str]) -> Iterator[Block]:
        """Every row at `keys`, a bounded number of columns at a time."""

    def combine(self, coefficients: Tensor, keys: Sequence[str]) -> State:
        """One combination of the rows for each row of `coefficients`, stacked."""
        coefficients = coefficients.to(self.dtype)
        flat = {key: coefficients.new_empty(len(coefficients), self.shapes[key].numel()) for key in keys}
        for key, columns, vectors in self.blocks(keys):
            torch.mm(coefficients, vectors, out=flat[key][:, columns])
        return {key: stack.view(len(stack), *self.shapes[key]) for key, stack in flat.items()}

    def combined(self, coefficients: Tensor) -> "UpdateMatrix":
        """The matrix of those combinations."""
        return _Combined(self, coefficients).in_memory()

    def only(self, keys: Sequence[str]) -> "UpdateMatrix":
        """The same rows at `keys` alone."""
        if len(keys) == len(self.shapes):
            return self
        part = copy.copy(self)
        UpdateMatrix.__init__(part, self.rows, {key: self.shapes[key] for key in keys}, self.dtype)
        return part.in_memory()

    def in_memory(self) -> "UpdateMatrix":
        """The same matrix, in memory if it is small."""
        if not self.fits:
            return self
        stacks = {key: torch.empty(self.rows, *shape, dtype=self.dtype) for key, shape in self.shapes.items()}
        for key, columns, vectors in self.blocks(list(stacks)):
            stacks[key].view(self.rows, -1)[:, columns] = vectors
        return InMemoryMatrix(self.rows, stacks, self.dtype)

    def dense(self) -> Tensor:
        """All of it in memory, [rows, parameters]."""
        matrix, start = torch.empty(self.rows, self.parameters, dtype=self.dtype), 0
        for block in self.blocks(list(self.shapes)):
            matrix[:, start : start + block.vectors.shape[1]] = block.vectors
            start += block.vectors.shape[1]
        return matrix

    def coordinates(self, scales: State | None = None, width: int = SKETCH_WIDTH) -> Tensor:
        """A short float64 vector for each row, and last for a row of ones, with their inner products.

        With `scales`, only its keys count, and each number is multiplied by its scale.
        """
        blocks = self._scaled_blocks(scales)
        if self.rows > EXACT_ROWS:
            return _count_sketch(blocks, self.rows + 1, width)
        gram = torch.zeros(self.rows + 1, self.rows + 1, dtype=torch.float64)
        for vectors in blocks:
            gram.addmm_(vectors, vectors.T)
        # Rows of unit length, so that one huge update cannot drown the others in rounding.
        lengths = gram.diagonal().sqrt()
        divisors = torch.where(lengths > 0, lengths, 1)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram / divisors / divisors[:, None])
        coordinates: Tensor = lengths[:, None] * eigenvectors * eigenvalues.clamp_min(0).sqrt()
        return coordinates

    def _scaled_blocks(self, scales: State | None) -> Iterator[Tensor]:
        for key, columns, vectors in self.blocks(list(scales or self.shapes)):
            scale = scales[key].expand(self.shapes[key]).reshape(-1)[columns] if scales else None
            width = max(256, 2**19 // self.rows)  # small enough to stay in cache
            for start in range(0, vectors.shape[1], width):
                cut = vectors[:, start : start + width]
                part = torch.empty(self.rows + 1, cut.shape[1], dtype=torch.float64)
                part[:-1], part[-1] = cut, 1
                yield part if scale is None else part.mul_(scale[start : start + width])


class InMemoryMatrix(UpdateMatrix):
    def __init__(self, rows: int, stacks: State, dtype: torch.dtype) -> None:
        super().__init__(rows, {key: stack.shape[1:] for key, stack in stacks.items()}, dtype)
        self._stacks = stacks

    def blocks(self, keys: Sequence[str]) -> Iterator[Block]:
        for key in keys:
            yield Block(key, slice(None), self._stacks[key].reshape(self.rows, -1))


class _Combined(UpdateMatrix):
    def __init__(self, parent: UpdateMatrix, coefficients: Tensor) -> None:
        super().__init__(len(coefficients), parent.shapes, parent.dtype)
        self._parent, self._used = parent, coefficients.any(0).nonzero().flatten()
        self._coefficients = coefficients[:, self._used].to(parent.dtype)

    def blocks(self, keys: Sequence[str]) -> Iterator[Block]:
        for block in self._parent.blocks(keys):
            yield block._replace(vectors=self._coefficients @ block.vectors[self._used])


def _count_sketch(blocks: Iterator[Tensor], rows: int, width: int) -> Tensor:
    """Add each column, with a random sign, to a random one of few (Charikar, Chen and Farach-Colton 2002)."""
    generator = torch.Generator().manual_seed(0)
    sketch = torch.zeros(width, rows, dtype=torch.float64)
    free = torch.empty(0, dtype=torch.int64)
    for vectors in blocks:
        count = vectors.shape[1]
        # Dealt out evenly, so that a model with few parameters loses nothing.
        while len(free) < count:
            free = torch.cat([free, torch.randperm(width, generator=generator)])
        signs = torch.randint(2, (count,), generator=generator) * 2 - 1
        sketch.index_add_(0, free[:count], (vectors * signs).T.contiguous())
        free = free[count:]
    return sketch[sketch.any(dim=1)].T.contiguous()
