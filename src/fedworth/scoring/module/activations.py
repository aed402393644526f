"""What a frozen backbone hands to the trained top, as a test set holds it: with the rows first."""

import math

import torch
from torch import Tensor

from fedworth.scoring.module.splitting import CannotSplitError, unexpanded


class Activation:
    """Where one tensor has its rows, and how it lies in memory, on which `view` and speed depend."""

    def __init__(self, first: Tensor, rows: int, other: Tensor, other_rows: int) -> None:
        """From what it was for two batches of different sizes."""
        axes = [axis for axis, size in enumerate(first.shape) if other.shape[axis : axis + 1] != (size,)]
        self._axis, self._shape, self._dtype = axes[0], list(first.shape), first.dtype
        self._per_row = first.size(self._axis) // rows  # several, as where heads join the batch's axis
        strides = (first if rows > other_rows else other).stride()  # an axis of one element has any stride
        self._repeated = [not stride and axis != self._axis for axis, stride in enumerate(strides)]
        self._order = sorted(range(first.ndim), key=lambda axis: -(strides[axis] or math.inf))
        self._back = [self._order.index(axis) for axis in range(first.ndim)]
        if not (self.fits(first, rows) and self.fits(other, other_rows)):
            raise CannotSplitError("An activation does not have a part for each row.")

    def fits(self, tensor: Tensor, rows: int) -> bool:
        if tensor.dtype != self._dtype or list(tensor.shape) != self._shape_for(rows):
            return False
        sizes = unexpanded(tensor).shape
        return all(size == 1 for size, repeated in zip(sizes, self._repeated, strict=True) if repeated)

    def by_row(self, tensor: Tensor, rows: int) -> Tensor:
        once = tensor[tuple(slice(1 if repeated else None) for repeated in self._repeated)]
        place = self._back[self._axis]
        return torch.unflatten(once.permute(self._order), place, (rows, self._per_row)).movedim(place, 0)

    def restored(self, by_row: Tensor) -> Tensor:
        """A copy, which the top may write into."""
        place = self._back[self._axis]
        copied = by_row.movedim(0, place).clone(memory_format=torch.contiguous_format)
        return copied.flatten(place, place + 1).permute(self._back).expand(self._shape_for(len(by_row)))

    def _shape_for(self, rows: int) -> list[int]:
        return [rows * self._per_row if axis == self._axis else size for axis, size in enumerate(self._shape)]
