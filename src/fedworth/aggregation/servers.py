"""Many servers that follow one rule."""

import torch
from torch import Tensor

from fedworth.run.servers import Memory, ServerRule


class CoalitionServers:
    """The state of `count` servers that follow one rule, each a row."""

    def __init__(self, rule: ServerRule, count: int) -> None:
        self._rule, self._count = rule, count
        self.restart()

    def restart(self) -> None:
        self._memory: Memory | None = None
        self._taken = torch.zeros(self._count, 1, dtype=torch.int64)

    def preview(self, mean_updates: Tensor, skipped: int = 0) -> Tensor:
        """The steps that these updates would bring, without taking them."""
        return self._rule.step(mean_updates, self._memory, self._taken + skipped)[0]

    def step(self, mean_updates: Tensor, active: Tensor, skipped: int = 0) -> Tensor:
        """[count, numbers]. A server that had no replies keeps its state and takes no step."""
        steps, memory = self._rule.step(mean_updates, self._memory, self._taken + skipped)
        idle = (~active).nonzero().flatten()
        if len(idle):
            kept = self._memory or tuple(torch.zeros_like(part) for part in memory)
            memory = tuple(new.index_copy(0, idle, old[idle]) for new, old in zip(memory, kept, strict=True))
            steps = steps.index_fill(0, idle, 0)
        self._memory, self._taken = memory, self._taken + active[:, None]
        return steps
