"""Many perceptrons trained as one, on the CPU or CUDA, under any of the optimisers."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fedworth.run.arithmetic import tf32_products
from fedworth.run.states import State, full_precision
from fedworth.scoring.perceptron.tracing import Perceptron, apply_stacked
from fedworth.simulation.datasets import Examples
from fedworth.simulation.lanes import Course, Lanes
from fedworth.simulation.training import Job, Step, Trainer, Training, descent, minibatches

_LARGE_STEP = 2**28  # multiplications in the first layers. A smaller step gains nothing from tensor cores


class StackedTrainer(Trainer):
    """A job's models see the same minibatches, so their first layers are one matrix product.

    The optimisers work number by number, so they need not know that the models are stacked.
    """

    name = "stacked"

    def __init__(self, perceptron: Perceptron, data: Examples, training: Training) -> None:
        self._first, self._rest, self._training = perceptron.first, perceptron.rest, training
        self._keys = list(dict.fromkeys(perceptron.tensors()))
        self._data, self._device = (data[0].flatten(1), data[1]), data[0].device
        self._lanes = Lanes(self._device) if data[0].is_cuda else None
        self.models_at_once = 1024 if self._lanes else 32
        # Plain SGD can add the first weights' gradient to them as it is made, and never store it.
        untied = perceptron.tensors().count(self._first.weight) == 1
        self._steps_directly = training.is_plain_sgd and untied and len(self._keys) > 1

    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        # A GPU takes all jobs at once. The CPU is kept busy by one, and holds no more.
        for group in [jobs] if self._lanes else ([job] for job in jobs):
            for job, stacks in zip(group, self._trained(group), strict=True):
                yield job.models | {key: stack.detach().to(job.models[key]) for key, stack in stacks.items()}

    @full_precision()
    def _trained(self, jobs: Sequence[Job]) -> list[State]:
        copies = [
            {key: job.models[key].contiguous().to(self._device, copy=True) for key in self._keys}
            for job in jobs
        ]
        # Held here, since the lanes are still at work on them when they have given the last step.
        orders, steps = [job.order.to(self._device) for job in jobs], list(map(self._descent, copies))
        courses = [
            (step, minibatches(order, self._training.batch))
            for step, order in zip(steps, orders, strict=True)
        ]
        (self._lanes.run if self._lanes else _in_turn)(courses)
        return copies

    def _descent(self, stacks: State) -> Step:
        for key, stack in stacks.items():
            stack.requires_grad_(key != self._first.weight or not self._steps_directly)
        step = descent(stacks.values(), partial(self._loss, stacks), self._data, self._training)
        is_large = stacks[self._first.weight].numel() * self._training.batch >= _LARGE_STEP
        return tf32_products()(step) if self._lanes and is_large else step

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


def _in_turn(courses: Sequence[Course]) -> None:
    for step, batches in courses:
        for rows in batches:
            step(rows)
