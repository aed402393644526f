"""Weighted means of stacked outputs."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn.functional import embedding_bag, pad

_MIXED_NUMBERS = {"cpu": 2**20, "cuda": 2**24}  # at once: few enough for the cache, or enough to fill a card
_SPARSE = 0.1  # where fewer of the weights count, picking the models out beats a matrix product


class Means:
    """`weights` are [means, models]."""

    def __init__(self, weights: Tensor) -> None:
        self.weights, self._picks = weights, None
        if weights.count_nonzero() < _SPARSE * weights.numel():
            means, models = weights.nonzero(as_tuple=True)
            starts = pad(means.bincount(minlength=len(weights)).cumsum(0), (1, 0))
            self._picks = models.contiguous(), weights[means, models], starts

    def of(self, stack: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """A few of the means of `stack`, [models, ...], at a time."""
        flat = stack.flatten(1)
        size = max(1, _MIXED_NUMBERS[flat.device.type] // max(1, flat.shape[1]))
        for start in range(0, len(self.weights), size):
            some = slice(start, min(start + size, len(self.weights)))
            yield some, self._mixed(some, flat).view(some.stop - start, *stack.shape[1:])

    def _mixed(self, some: slice, flat: Tensor) -> Tensor:
        if self._picks is None or not flat.numel():
            return self.weights[some] @ flat
        models, weights, starts = self._picks
        own = slice(starts[some.start], starts[some.stop])
        return embedding_bag(
            models[own], flat, starts[some] - own.start, mode="sum", per_sample_weights=weights[own]
        )
