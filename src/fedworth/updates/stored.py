"""Matrices that are read from files whenever they are used."""

import sys
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from io import FileIO
from itertools import groupby

import torch
from torch import Tensor

from fedworth.files import check_temporary_room
from fedworth.run.places import ColumnReader, Place
from fedworth.updates.matrix import (
    BLOCK_NUMBERS,
    Block,
    InMemoryMatrix,
    UpdateMatrix,
    cuts,
    uninitialised,
)

_NARROWEST, _WIDEST = 2**12, 2**16  # columns read at once
_GET_SEALS = 1034  # Linux's F_GET_SEALS, which some builds of Python lack


class StoredMatrix(UpdateMatrix):
    """Row i is the tensor at `places[key][i]`, less the one of the earlier row `bases[i]` if there is one."""

    def __init__(
        self,
        places: Mapping[str, Sequence[Place]],
        bases: Sequence[int | None],
        shapes: Mapping[str, torch.Size],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(len(bases), shapes, dtype)
        self.places, self.bases = places, bases

    def blocks(
        self, keys: Sequence[str], rows: Tensor | None = None, width: int | None = None
    ) -> Iterator[Block]:
        wanted = list(range(self.rows)) if rows is None else rows.tolist()
        read, subtractions = self._plan(wanted)
        memory = torch.empty(0, dtype=self.dtype)
        with ColumnReader() as reader:
            for key, parts in self._cuts(keys, len(read), width):
                places = [self.places[key][row] for row in read]
                for columns in parts:
                    if (size := len(read) * (columns.stop - columns.start)) > len(memory):
                        memory = uninitialised(size, dtype=self.dtype)
                    vectors = memory[:size].view(len(read), columns.stop - columns.start)
                    reader.read(places, columns.start, vectors)
                    yield Block(key, columns, _subtracted(vectors, subtractions)[: len(wanted)])

    def loaded(self) -> InMemoryMatrix:
        matrix, (_, subtractions) = self.blank(self.rows), self._plan(list(range(self.rows)))
        with ColumnReader() as reader:
            for key, _, vectors in matrix.blocks(list(self.shapes)):
                if vectors.numel():
                    reader.read(self.places[key], 0, vectors)
                    _subtracted(vectors, subtractions)
        return matrix

    def _plan(self, wanted: list[int]) -> tuple[list[int], list[tuple[slice, int]]]:
        """The rows to read, with the wanted ones first, and which of those to take from which."""
        bases = [self.bases[row] for row in wanted]
        read = [*wanted, *sorted({base for base in bases if base is not None}.difference(wanted))]
        at, subtractions, start = {row: place for place, row in enumerate(read)}, [], 0
        for base, alike in groupby(bases):
            stop = start + len(list(alike))
            if base is not None:
                subtractions.append((slice(start, stop), at[base]))
            start = stop
        return read, subtractions[::-1]  # a base is used before it is changed

    def _cuts(self, keys: Sequence[str], rows: int, width: int | None) -> Iterator[tuple[str, list[slice]]]:
        # Saved results depend on a sketch, and that on these cuts, which run on from tensor to tensor.
        sketched = not width and self.is_sketched and rows == self.rows
        roomy = BLOCK_NUMBERS // rows if sketched else min(_WIDEST, BLOCK_NUMBERS // 4 // max(1, rows))
        width, passed = width or max(_NARROWEST, roomy), 0
        for key in keys:
            yield key, cuts(self.shapes[key].numel(), width, passed * sketched)
            passed += self.shapes[key].numel()


def _subtracted(vectors: Tensor, subtractions: list[tuple[slice, int]]) -> Tensor:
    for rows, base in subtractions:
        vectors[rows].sub_(vectors[base])
    return vectors


def kept(matrix: UpdateMatrix) -> UpdateMatrix:
    """A matrix that is costly to compute: in memory, or else in a temporary file if there is room for it."""
    if matrix.fits:
        return matrix.loaded()
    return written(matrix) or matrix


def written(matrix: UpdateMatrix) -> StoredMatrix | None:
    """The matrix in a temporary file, if there is a disk with room for it.

    Updates can reveal training data. This file is private, has no name, and ends with its process.
    """
    with suppress(OSError):
        return _write(matrix)
    return None


def _write(matrix: UpdateMatrix) -> StoredMatrix:
    itemsize = matrix.dtype.itemsize
    check_temporary_room(matrix.rows * matrix.parameters * itemsize)
    file, places, start = tempfile.TemporaryFile(buffering=0), OrderedDict(), 0  # noqa: SIM115
    for key, shape in matrix.shapes.items():
        size = shape.numel() * itemsize
        places[key] = [Place(file, start + row * size, matrix.dtype) for row in range(matrix.rows)]
        start += matrix.rows * size
    stored = StoredMatrix(places, [None] * matrix.rows, matrix.shapes, matrix.dtype)
    close = weakref.finalize(places, file.close)  # which parts of the matrix share
    try:
        if _is_in_memory(file):
            raise OSError("the folder is no disk")
        for key, columns, vectors in matrix.blocks(list(matrix.shapes)):
            for place, numbers in zip(places[key], vectors.contiguous().numpy(), strict=True):
                file.seek(place.offset + columns.start * itemsize)
                if file.write(numbers.data) != numbers.nbytes:
                    raise OSError("the disk is full")
    except BaseException:
        close()
        raise
    return stored


def _is_in_memory(file: FileIO) -> bool:
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(file, _GET_SEALS)  # only the files of a tmpfs have seals
            return True
    return False
