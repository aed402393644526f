"""Vectors in parameter space that need not fit in memory."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedworth.run.states import State

IN_MEMORY_BYTES = 2**29  # a matrix this small is read once and kept
BLOCK_NUMBERS = 2**24  # read at once from a larger one
EXACT_ROWS = 1000  # past this, inner products come from a sketch
SKETCH_WIDTH = 4096
_GATHERED_NUMBERS = 2**20
CPU = torch.device("cpu")


class Block(NamedTuple):
    key: str
    columns: slice  # of the flattened tensor
    vectors: Tensor  # [rows, columns]


def cuts(size: int, width: int, passed: int = 0) -> list[slice]:
    """`size` columns in parts of `width`, of which the first already holds `passed`."""
    edges = sorted({0, *range(-passed % width, size, width), size})
    return [slice(*ends) for ends in pairwise(edges)]


def uninitialised(*shape: int, dtype: torch.dtype, device: torch.device = CPU) -> Tensor:
    """`torch.empty`, but NumPy asks for huge pages, which are several times quicker to fill."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**22 or device != CPU:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)


def spare_bytes(device: torch.device) -> int:
    """What a card can keep, and still have half of its memory for scoring."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) - total // 2


def squared_lengths(vectors: Tensor) -> Tensor:
    """In float64, to be summed over blocks."""
    lengths: Tensor = vectors.norm(dim=1)
    return lengths.double().square()


class UpdateMatrix(ABC):
    """`rows` vectors, each shaped like a state dict. Row 0 is the initial model."""

    device = CPU

    def __init__(self, rows: int, shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> None:
        self.rows, self.shapes, self.dtype = rows, dict(shapes), dtype
        self.parameters = sum(shape.numel() for shape in shapes.values())
        self.fits = rows * self.parameters * dtype.itemsize <= IN_MEMORY_BYTES
        self._copies: dict[torch.device, InMemoryMatrix | None] = {}

    @property
    def is_sketched(self) -> bool:
        """Whether `coordinates` give the inner products only roughly."""
        return self.rows > EXACT_ROWS

    @property
    def dimensions(self) -> int:
        """As `coordinates` show them, random vectors line up as they would in this many dimensions."""
        return min(self.parameters, SKETCH_WIDTH) if self.is_sketched else self.parameters

    @abstractmethod
    def blocks(
        self, keys: Sequence[str], rows: Tensor | None = None, width: int | None = None
    ) -> Iterator[Block]:
        """The matrix at `keys`, a bounded number of columns at a time. A block may overwrite the last.

        `rows` are some of them, in rising order. With a `width`, every tensor is cut into parts of that.
        """

    def combine(self, coefficients: Tensor, keys: Sequence[str]) -> State:
        """One combination of the rows for each row of `coefficients`, stacked."""
        rows = _few_used_rows(coefficients) if self.device == CPU else None
        coefficients = (coefficients if rows is None else coefficients[:, rows]).to(self.device, self.dtype)
        count, blank = len(coefficients), partial(uninitialised, dtype=self.dtype, device=self.device)
        flat = {key: blank(count, self.shapes[key].numel()) for key in keys}
        for key, columns, vectors in self.blocks(keys, rows):
            torch.mm(coefficients, vectors, out=flat[key][:, columns])
        return {key: stack.view(count, *self.shapes[key]) for key, stack in flat.items()}

    def combined(self, coefficients: Tensor, rows: Tensor) -> UpdateMatrix:
        """The matrix of those combinations of `rows`, which is computed whenever it is used."""
        return _Combined(self, coefficients, rows)

    def only(self, keys: Sequence[str]) -> UpdateMatrix:
        """The same rows at `keys` alone."""
        if len(keys) == len(self.shapes):
            return self
        part = copy.copy(self)
        UpdateMatrix.__init__(part, self.rows, {key: self.shapes[key] for key in keys}, self.dtype)
        return part.in_memory()

    def in_memory(self) -> UpdateMatrix:
        """The same matrix, in memory if it is small."""
        return self.loaded() if self.fits else self

    def on(self, device: torch.device) -> UpdateMatrix:
        """A copy on a card, which is made once. Or else the matrix itself, if there is no room."""
        if device.type == "cpu" or self.device != CPU:
            return self
        if device not in self._copies:
            has_room = self.rows * self.parameters * self.dtype.itemsize <= spare_bytes(device)
            self._copies[device] = self._filled(self.blank(self.rows, device)) if has_room else None
        return self._copies[device] or self

    def loaded(self) -> InMemoryMatrix:
        return self._filled(self.blank(self.rows))

    def blank(self, rows: int, device: torch.device = CPU) -> InMemoryMatrix:
        """A matrix with these columns, to be filled."""
        blank = partial(uninitialised, rows, dtype=self.dtype, device=device)
        return InMemoryMatrix(rows, {key: blank(*shape) for key, shape in self.shapes.items()}, self.dtype)

    def _filled(self, matrix: InMemoryMatrix) -> InMemoryMatrix:
        for key, columns, vectors in self.blocks(list(self.shapes)):
            matrix.flat[key][:, columns].copy_(vectors)
        return matrix

    def coordinates(self, scales: State | None = None, width: int = SKETCH_WIDTH) -> Tensor:
        """A short float64 vector for each row, and last for a row of ones, with their inner products.

        With `scales`, only its keys count, and each number is multiplied by its scale.
        """
        blocks = self._scaled_blocks(scales)
        if self.is_sketched:
            return _count_sketch(blocks, self.rows + 1, width)
        gram = torch.zeros(self.rows + 1, self.rows + 1, dtype=torch.float64)
        stripes = cuts(len(gram), max(32, len(gram) // 8))
        for vectors in blocks:
            for rows in stripes:  # of the lower triangle, which is all that `eigh` reads
                gram[rows, : rows.stop].addmm_(vectors[rows], vectors[: rows.stop].T)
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
        self.flat = {key: stack.reshape(rows, self.shapes[key].numel()) for key, stack in stacks.items()}
        self.device = next((stack.device for stack in stacks.values()), CPU)

    def blocks(
        self, keys: Sequence[str], rows: Tensor | None = None, width: int | None = None
    ) -> Iterator[Block]:
        rows = None if rows is None or len(rows) == self.rows else rows
        if rows is not None:
            width = width or max(1, _GATHERED_NUMBERS // len(rows))
        for key in keys:
            size = self.shapes[key].numel()
            for columns in cuts(size, width) if width else [slice(0, size)]:
                vectors = self.flat[key][:, columns]
                if rows is not None:
                    vectors = torch.from_numpy(vectors.numpy()[rows.numpy()])
                yield Block(key, columns, vectors)


class _Combined(UpdateMatrix):
    def __init__(self, parent: UpdateMatrix, coefficients: Tensor, rows: Tensor) -> None:
        super().__init__(len(coefficients), parent.shapes, parent.dtype)
        self._parent, self._used, self._coefficients = parent, rows, coefficients.to(parent.dtype)

    def blocks(
        self, keys: Sequence[str], rows: Tensor | None = None, width: int | None = None
    ) -> Iterator[Block]:
        coefficients = self._coefficients if rows is None else self._coefficients[rows]
        for block in self._parent.blocks(keys, self._used, width):
            yield block._replace(vectors=coefficients @ block.vectors)


def _few_used_rows(coefficients: Tensor) -> Tensor | None:
    """The rows of the matrix that `coefficients` use, if they are few enough to be worth gathering."""
    used = coefficients.any(0).nonzero().flatten()
    return used if 0 < len(used) <= coefficients.shape[1] / 2 else None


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
