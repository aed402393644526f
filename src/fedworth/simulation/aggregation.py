"""The server's side of a round, for many coalitions at once."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fedworth.aggregation.servers import CoalitionServers
from fedworth.run.servers import ServerRule
from fedworth.run.states import State


class Aggregator:
    """Holds each coalition's global model. The rule moves `parameters`; the rest is averaged."""

    def __init__(self, initial: State, count: int, rule: ServerRule, parameters: Collection[str]) -> None:
        self.models = {key: tensor.expand(count, *tensor.shape).clone() for key, tensor in initial.items()}
        self._count = count
        self._servers = {} if rule.is_plain else {key: CoalitionServers(rule, count) for key in parameters}

    def aggregate(self, replies: Iterable[tuple[Tensor, float, State]]) -> None:
        """Each client's reply: the coalitions that hold it, its weight, and its model in each or for all."""
        totals = torch.zeros(self._count, 1, dtype=torch.float64)
        before = {
            key: stack.view(self._count, -1).to(torch.promote_types(stack.dtype, torch.float32))
            for key, stack in self.models.items()
        }
        sums = {key: torch.zeros_like(flat) for key, flat in before.items()}
        for coalitions, weight, sent in replies:
            totals[coalitions] += weight
            for key, stack in sent.items():
                updates = before[key][coalitions].view(-1, *stack.shape[1:]).sub_(stack)
                sums[key].index_add_(0, coalitions, updates.view(len(coalitions), -1), alpha=-weight)
        for key, stack in self.models.items():
            step = sums[key].div_(totals.clamp_min(1e-30).to(sums[key]))
            if key in self._servers:
                step = self._servers[key].step(step, totals[:, 0] > 0)
            self.models[key] = (before[key] + step).view(stack.shape).to(stack.dtype)
