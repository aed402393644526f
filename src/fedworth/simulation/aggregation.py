"""The server's side of a round, for many coalitions at once."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from fedworth.aggregation.mean import WeightedSums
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
        before = {
            key: stack.view(self._count, -1).to(torch.promote_types(stack.dtype, torch.float32))
            for key, stack in self.models.items()
        }
        sums = {key: WeightedSums(flat) for key, flat in before.items()}
        for coalitions, weight, sent in replies:
            for key, stack in sent.items():
                # The updates with their signs turned, which can be made in place.
                reversed_ = before[key][coalitions].view(-1, *stack.shape[1:]).sub_(stack)
                sums[key].add(coalitions, weight, reversed_.view(len(coalitions), -1))
        for key, stack in self.models.items():
            step = sums[key].means().neg_()
            if key in self._servers:
                active = torch.from_numpy(sums[key].totals[:, 0] > 0)
                step = self._servers[key].step(step.cpu(), active).to(step.device)
            self.models[key] = (before[key] + step).view(stack.shape).to(stack.dtype)
