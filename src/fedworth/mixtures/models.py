"""What a game hands to an evaluator."""

from collections.abc import Collection, Mapping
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
    def of(cls, initial: State, stacks: State, dtype: torch.dtype) -> "Mixtures":
        """Models that are already built, given as stacked tensors."""
        rows = {key: torch.cat([initial[key][None], stack]).to(dtype) for key, stack in stacks.items()}
        count = len(next(iter(rows.values())))
        return cls(HeldSpan(count, rows, dtype), torch.eye(count, dtype=torch.float64)[1:])

    @classmethod
    def displaced(
        cls, initial: Tensor, displacements: Tensor, shapes: Mapping[str, torch.Size]
    ) -> "Mixtures":
        """The flat `initial` model plus each row of `displacements`."""
        parts = torch.cat([initial[None], displacements]).split(
            [shape.numel() for shape in shapes.values()], dim=1
        )
        rows = {
            key: part.reshape(-1, *shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)
        }
        coefficients = torch.eye(1 + len(displacements), dtype=torch.float64)[1:]
        coefficients[:, 0] = 1
        return cls(HeldSpan(1 + len(displacements), rows, initial.dtype), coefficients)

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
