"""Where a server's new model can lie, given that it rounded at every operation.

An adaptive server divides by √v + τ, which can turn the last bit of a mean into a whole step, and
keeps that bit in its state. No fixed tolerance fits, so each number carries its own interval.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from fedworth.run.servers import Adaptive, FedYogi, Memory, ServerRule

Interval = tuple[Tensor, Tensor]
MemoryRange = tuple[Interval, ...]
# In half precision the worst-case bound for many clients would admit any aggregate.
_LOOSEST = 0.05


@dataclass(frozen=True)
class Rounding:
    relative: float
    underflow: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], additions: int) -> Rounding:
        # Even a float64 server may have computed its weights in float32.
        formats = [torch.finfo(dtype) for dtype in {torch.float32, *dtypes} if dtype.is_floating_point]
        # Each addition can be off by half a unit in the last place, and so can the few other operations.
        roundings = additions / 2 + 4
        return cls(
            min(roundings * max(info.eps for info in formats), _LOOSEST),
            roundings * max(info.eps * info.tiny for info in formats),
        )

    def slack(self, scale: Tensor) -> Tensor:
        return self.relative * scale + self.underflow

    def widen(self, interval: Interval) -> Interval:
        low, high = interval
        slack = self.slack(torch.maximum(low.abs(), high.abs()))
        return low - slack, high + slack


def possible_steps(
    rule: ServerRule, update: Interval, memory: MemoryRange | None, count: int, rounding: Rounding
) -> tuple[Interval, MemoryRange]:
    """`rule.step` for intervals. Each part of it is monotone in Δ or Δ², so the corners bound it."""
    nearest_zero = torch.zeros_like(update[0]).clamp(*update)
    states: list[Memory | None] = list(zip(*memory, strict=True)) if memory else [None]
    corners = [rule.remember(change, state) for change in (*update, nearest_zero) for state in states]
    parts = [_hull(part) for part in zip(*corners, strict=True)]
    if isinstance(rule, FedYogi) and memory:
        # The exception: Yogi's v jumps where v = Δ², and may have gone either way.
        low, high = memory[1]
        square = torch.maximum(update[0].square(), update[1].square())
        jump = (1 - rule.beta_2) * square * ((low <= square) & (nearest_zero.square() <= high))
        parts[1] = _hull(
            [*parts[1], *(torch.where(jump > 0, v, parts[1][0]) for v in (low - jump, high + jump))]
        )
    parts = [rounding.widen(part) for part in parts]
    if isinstance(rule, Adaptive):
        parts[1] = parts[1][0].clamp(min=0), parts[1][1]
    return rounding.widen(_hull(rule.move(corner, count) for corner in product(*parts))), tuple(parts)


def _hull(tensors: Iterable[Tensor]) -> Interval:
    corners = list(tensors)
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)
