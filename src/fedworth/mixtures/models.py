"""What a game hands to an evaluator."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from fedworth.mixtures.span import HeldSpan, Span
from fedworth.run.states import State


@dataclass(frozen=True)
class Mixtures:
    """Model j is `coefficients[j] @ span`. For parameters, the first coefficient is always 1."""

    span: Span
    coefficients: Tensor  # [models, span.rows], float64
    buffers: "Mixtures | None" = None  # mixed by a rule of their own, from a span of their own

    @classmethod
    def of(cls, initial: State, parameters: State, buffers: State, dtype: torch.dtype) -> "Mixtures":
        """Models that are already built, given as stacked tensors."""
        count = len(next(iter(parameters.values())))
        each = torch.eye(count + 1, dtype=torch.float64)[1:]

        def span(stacks: State) -> Span:
            rows = {key: torch.cat([initial[key][None], stack]).to(dtype) for key, stack in stacks.items()}
            return HeldSpan(count + 1, rows, dtype)

        changes = {key: stack.to(dtype) - initial[key] for key, stack in parameters.items()}
        from_initial = each.index_fill(1, torch.tensor(0), 1)
        return cls(span(changes), from_initial, cls(span(buffers), each) if buffers else None)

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
