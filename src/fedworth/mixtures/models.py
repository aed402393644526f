"""What a game hands to an evaluator."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from fedworth.mixtures.span import Span
from fedworth.run.states import State


@dataclass(frozen=True)
class Mixtures:
    """Model j is `coefficients[j] @ span`. The first coefficient, the initial model's, is always 1."""

    span: Span
    coefficients: Tensor  # [models, span.rows], float64
    buffers: "Mixtures | None" = None  # mixed by a rule of their own, from a span of their own

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, models: slice) -> "Mixtures":
        return Mixtures(self.span, self.coefficients[models], self.buffers[models] if self.buffers else None)

    def stacked(self, keys: Collection[str] | None = None) -> State:
        """The models' tensors, stacked along a new first dimension: all of them, or those among `keys`."""
        wanted = [key for key in self.span.shapes if keys is None or key in keys]
        return self.span.combine(self.coefficients, wanted) | (
            self.buffers.stacked(keys) if self.buffers else {}
        )
