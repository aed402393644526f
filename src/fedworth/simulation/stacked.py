"""Many perceptrons trained as one, on the CPU or CUDA, under any of the optimisers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fedworth.run.states import State, full_precision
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
        self._data, self._device = (data[0].flatten(1), data[1]), data[0].device
        self.models_at_once = 1024 if data[0].is_cuda else 32
        # Plain SGD can add the first weights' gradient to them as it is made, and never store it.
        untied = perceptron.tensors().count(self._first.weight) == 1
        self._steps_directly = training.is_plain_sgd and untied and len(self._keys) > 1

    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        for job in jobs:
            stacks = {key: job.models[key].contiguous().to(self._device, copy=True) for key in self._keys}
            self._descend(stacks, job.order)
            yield job.models | {key: stack.detach().to(job.models[key]) for key, stack in stacks.items()}

    @full_precision()
    def _descend(self, stacks: State, order: Tensor) -> None:
        for key, stack in stacks.items():
            stack.requires_grad_(key != self._first.weight or not self._steps_directly)
        descend(stacks.values(), partial(self._loss, stacks), self._data, order, self._training)

    def _loss(self, stacks: State, inputs: Tensor, labels: Tensor) -> Tensor:
        """The sum of the models' mean losses, which gives each model its own gradient."""
        models, weights = len(stacks[self._first.weight]), stacks[self._first.weight].flatten(0, 1)
        hidden = weights @ inputs.T
        if self._steps_directly:

            def step(gradient: Tensor) -> None:
                weights.addmm_(gradient, inputs, alpha=-self._training.rate)

            hidden.requires_grad_().register_hook(step)
        hidden = hidden.view(models, -1, len(inputs))
        # A new tensor either way, since an activation may work in place.
        hidden = hidden + (stacks[self._first.bias][:, :, None] if self._first.bias else 0)
        logits = apply_stacked(self._rest, hidden, stacks)
        return torch.nn.functional.cross_entropy(logits, labels.expand(models, -1)) * models
