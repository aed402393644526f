"""Batches whose inputs are too large to keep in memory."""

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedworth.files import check_temporary_room
from fedworth.scoring.inputs import Batch, Inputs

_ALIGNMENT = 64


class _Stored(NamedTuple):
    place: slice
    dtype: torch.dtype
    shape: torch.Size


def on_disk(batches: Iterable[Batch], size: float) -> list[Batch]:
    """The same batches, with their positional inputs mapped from a temporary file without a name.

    Raises OSError if `size`, about how many bytes they take, is more than half of the free space.
    """
    check_temporary_room(size)
    with tempfile.TemporaryFile() as file:
        written = [
            (replace(batch, inputs=Inputs()), [_write(file, tensor) for tensor in batch.inputs])
            for batch in batches
        ]
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, np.uint8, "r+"))

    def read(stored: _Stored) -> Tensor:
        return mapped[stored.place].view(stored.dtype).view(stored.shape)

    return [replace(batch, inputs=Inputs(tuple(map(read, stored)))) for batch, stored in written]


def _write(file: IO[bytes], tensor: Tensor) -> _Stored:
    start = file.tell()
    file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    file.write(bytes(-tensor.nbytes % _ALIGNMENT))
    return _Stored(slice(start, start + tensor.nbytes), tensor.dtype, tensor.shape)
