"""Choosing the quickest trainer that gives the right answer."""

from collections.abc import Iterator

import torch
from torch import nn

from fedworth.errors import FedworthError, refusing
from fedworth.run.arithmetic import seeded
from fedworth.scoring.inputs import Inputs
from fedworth.scoring.perceptron.tracing import trace_perceptron
from fedworth.simulation.datasets import Examples
from fedworth.simulation.stacked import StackedTrainer
from fedworth.simulation.training import Job, Loss, PlainTrainer, Trainer, Training


def choose_trainer(module: nn.Module, data: Examples, training: Training, loss: Loss, trial: Job) -> Trainer:
    """A quick trainer must first take the `trial`'s steps as the plain one does."""
    plain = PlainTrainer(module, data, training, loss)
    classifies = loss is nn.functional.cross_entropy and data[1].ndim == 1
    if classifies:  # before any step: a GPU that meets such a label is lost to the process
        _check_labels(module, data)
    (expected,) = plain.train([trial])
    for trainer in _candidates(module, data, training) if classifies else ():
        (found,) = trainer.train([trial])
        if all(
            (found[key] - expected[key]).double().norm() <= 1e-2 * (expected[key] - start).double().norm()
            for key, start in trial.models.items()
            if start.is_floating_point()
        ):
            return trainer
    return plain


@torch.no_grad()
def _check_labels(module: nn.Module, data: Examples) -> None:
    inputs, labels = data
    with refusing("Training failed", Exception):
        classes = int(module.eval()(inputs[:2].clone()).shape[1])
    module.train()
    if labels.min() < 0 or labels.max() >= classes:
        raise FedworthError(f"The clients' labels must be the model's classes, 0 to {classes - 1}.")


def _candidates(module: nn.Module, data: Examples, training: Training) -> Iterator[Trainer]:
    inputs, labels = data
    parameters = dict(module.named_parameters())
    batches = [Inputs((inputs[:rows],)) for rows in (training.batch, 3)]
    with seeded(inputs.device, 0):
        perceptron = trace_perceptron(
            lambda batch: module(*batch.map(torch.clone)), parameters, batches, parameters
        )
    if (
        not perceptron
        or not perceptron.takes_raw_inputs
        or not all(p.requires_grad for p in parameters.values())
    ):
        return
    layers = perceptron.relu_layers() or []
    if (
        len(perceptron.rest) == 2 * len(layers) - 2
        and len(set(perceptron.tensors())) == 2 * len(layers) == len(perceptron.tensors())
        and training.is_plain_sgd
        and (inputs.dtype, labels.dtype, inputs.device.type) == (torch.float32, torch.int64, "cpu")
    ):
        from fedworth.simulation.compiled import CompiledTrainer

        yield CompiledTrainer(layers, data, training)
    yield StackedTrainer(perceptron, data, training)
