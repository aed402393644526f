"""Many perceptrons trained as one, on the CPU or CUDA, under any of the optimisers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fedworth.run.states import State
from fedworth.scoring.perceptron.tracing import Perceptron, apply_stacked
from fedworth.simulation.datasets import Examples
from fedworth.simulation.training import Job, Trainer, Training, descend


class StackedTrainer(Trainer):
    """A job's models see the same minibatches, so their first layers are one matrix product.

    The optimisers work number by number, so they need not know that the models are stacked.
    """

    name = "stacked"

    def __init__(self, perceptron: Perceptron, data: Examples, training: Training) -> None:
        self._first, self._rest, self._training = perceptron.first, perceptron.rest, training
        self._keys = list(dict.fromkeys(perceptron.tensors()))
        self._data = data[0].flatten(1), data[1]
        self.models_at_once = 1024 if data[0].is_cuda else 32

    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        for job in jobs:
            stacks = {
                key: job.models[key].contiguous().to(self._data[0].device, copy=True) for key in self._keys
            }
            parameters = [stack.requires_grad_() for stack in stacks.values()]
            descend(parameters, partial(self._loss, stacks), self._data, job.order, self._training)
            yield job.models | {key: stack.detach().cpu() for key, stack in stacks.items()}

    def _loss(self, stacks: State, inputs: Tensor, labels: Tensor) -> Tensor:
        """The sum of the models' mean losses, which gives each model its own gradient."""
        weights = stacks[self._first.weight]
        hidden = (weights.flatten(0, 1) @ inputs.T).view(len(weights), -1, len(inputs))
        if self._first.bias:
            hidden = hidden + stacks[self._first.bias][:, :, None]
        logits = apply_stacked(self._rest, hidden, stacks)
        return torch.nn.functional.cross_entropy(logits, labels.expand(len(weights), -1)) * len(weights)
