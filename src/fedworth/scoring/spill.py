"""Keeping tensors that need not fit in memory."""

import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from fedworth.files import check_temporary_room


class Spill:
    """The first `room` numbers stay where they are. The rest go to a temporary file without a name."""

    def __init__(self, room: float) -> None:
        self._room, self._written = room, 0

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A function that gives `tensor` back. OSError if the file would take half of the free space."""
        if tensor.numel() <= self._room:
            self._room -= tensor.numel()
            return lambda: tensor
        start, device = self._written, tensor.device
        check_temporary_room(tensor.nbytes + start / 2)  # what is written is no longer free
        self._file.seek(start)
        np.save(self._file, tensor.cpu().numpy())
        self._written = self._file.tell()

        def read() -> Tensor:
            self._file.seek(start)
            return torch.from_numpy(np.load(self._file)).to(device)

        return read

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
