"""Reading a few columns of many stored tensors, which a memory map would keep in memory."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from io import FileIO
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedworth.errors import FedworthError, refusing
from fedworth.run.checked_file import CheckedFile
from fedworth.run.tensor_files import DTYPES

# Files, well within what the system allows a process.
_MOST_OPEN = max(16, os.sysconf("SC_OPEN_MAX") // 4) if hasattr(os, "sysconf") else 128


class Place(NamedTuple):
    """Where a tensor's numbers begin."""

    file: CheckedFile | FileIO
    offset: int
    dtype: torch.dtype


def places_in(stored: CheckedFile, sizes: Mapping[str, int]) -> dict[str, Place]:
    """The tensors of a safetensors file that `sizes` names. The library does not tell their offsets."""
    stored.check()
    with refusing(f"Cannot read {stored}", OSError, ValueError, LookupError), stored.path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header, places = json.loads(file.read(length)), {}
        for name in sizes.keys() & header.keys():
            if math.prod(header[name]["shape"]) != sizes[name]:
                raise FedworthError(f"{stored} is damaged: {name!r} does not have the initial model's shape.")
            offset = 8 + length + header[name]["data_offsets"][0]
            places[name] = Place(stored, offset, DTYPES[header[name]["dtype"]])
    return places


class ColumnReader:
    """Keeps files open during a `with` block, and at its end makes sure that none had changed."""

    def __init__(self) -> None:
        self._open: dict[CheckedFile, FileIO] = {}
        self._used: set[CheckedFile] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for file in self._open.values():
            file.close()
        for stored in () if failure else self._used:
            stored.check()

    def read(self, places: Sequence[Place], start: int, out: Tensor) -> None:
        """Fill each row of `out` from its place, beginning at the number `start`."""
        dtype = out.dtype
        try:
            for row, (place, numbers) in enumerate(zip(places, out.numpy(), strict=True)):
                if place.dtype == dtype:
                    self._fill(place, start, numbers.data)
                else:
                    stored = torch.empty(len(numbers), dtype=place.dtype)
                    self._fill(place, start, stored.view(torch.uint8).numpy().data)
                    out[row] = stored
        except OSError as error:
            raise FedworthError(f"Cannot read {place.file}: {error.strerror or error}.") from error

    def _fill(self, place: Place, start: int, buffer: memoryview) -> None:
        file = self._opened(place.file) if isinstance(place.file, CheckedFile) else place.file
        file.seek(place.offset + start * place.dtype.itemsize)
        while (count := file.readinto(buffer)) != buffer.nbytes:
            if not count:
                raise OSError("it was cut short while in use")
            buffer = buffer.cast("B")[count:]

    def _opened(self, stored: CheckedFile) -> FileIO:
        if stored not in self._open:
            if len(self._open) == _MOST_OPEN:
                self._open.popitem()[1].close()  # the newest, since files are read in turn
            stored.check()
            self._open[stored] = FileIO(stored.path)
            self._used.add(stored)
        return self._open[stored]
