"""The quickest trainer: ReLU perceptrons under plain SGD, on the CPU."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch
from torch import Tensor

from fedworth.kernels.descent import train_epoch
from fedworth.kernels.simd import WIDTH
from fedworth.run.states import State
from fedworth.scoring.perceptron.tracing import Linear
from fedworth.simulation.datasets import Examples
from fedworth.simulation.training import Job, Trainer, Training

_TOGETHER = 4  # models that share a minibatch; more would push each other out of the cache


class CompiledTrainer(Trainer):
    """Each core takes a few models through a whole round."""

    name = "compiled"
    models_at_once = 32

    def __init__(self, layers: Sequence[Linear], data: Examples, training: Training) -> None:
        self._layers, self._training = [(layer.weight, str(layer.bias)) for layer in layers], training
        inputs = data[0].flatten(1)
        self._inputs = torch.nn.functional.pad(
            inputs, (0, _padded(inputs.shape[1]) - inputs.shape[1])
        ).contiguous()
        self._labels = data[1].contiguous()

    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        pool, stop = ThreadPoolExecutor(torch.get_num_threads()), Event()
        try:
            started = []
            for job in jobs:
                packed = [_pack(job.models[weight], job.models[bias]) for weight, bias in self._layers]
                groups = zip(*(stack.split(_TOGETHER) for stack in packed), strict=True)
                started.append(
                    (job, packed, [pool.submit(self._train, group, job, stop) for group in groups])
                )
            for job, packed, tasks in started:
                for task in tasks:
                    task.result()
                trained = dict(job.models)
                for (weight, bias), stack in zip(self._layers, packed, strict=True):
                    _, outputs, inputs = job.models[weight].shape
                    trained[weight], trained[bias] = stack[:, :inputs, :outputs].mT, stack[:, -1, :outputs]
                yield trained
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    def _train(self, models: tuple[Tensor, ...], job: Job, stop: Event) -> None:
        batch = min(self._training.batch, max(1, job.order.shape[1]))
        # Made by torch, which aligns them to cache lines.
        scratch = (
            tuple(torch.zeros(batch + 3, stack.shape[2]).numpy() for stack in models),
            tuple(torch.zeros(batch + 3, stack.shape[2]).numpy() for stack in models),
            tuple(torch.zeros(stack.shape[2] + 1, stack.shape[1] - 1).numpy() for stack in models),
        )
        arrays = tuple(stack.numpy() for stack in models)
        widths = tuple(job.models[bias].shape[1] for _, bias in self._layers)
        inputs, labels, rate = self._inputs.numpy(), self._labels.numpy(), float(self._training.rate)
        for epoch in job.order.numpy():
            if not stop.is_set():
                train_epoch(inputs, labels, epoch, batch, arrays, widths, rate, scratch)


def _padded(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


def _pack(weights: Tensor, biases: Tensor) -> Tensor:
    models, outputs, inputs = weights.shape
    packed = torch.zeros(models, _padded(inputs) + 1, _padded(outputs))
    packed[:, :inputs, :outputs], packed[:, -1, :outputs] = weights.mT, biases
    return packed
