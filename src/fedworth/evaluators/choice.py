"""Choosing the quickest evaluator that gives the right answer."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.evaluators.base import Evaluator, GeneralEvaluator, plain_outputs
from fedworth.evaluators.metrics import MetricFactory
from fedworth.evaluators.network import Network
from fedworth.evaluators.perceptron import PerceptronEvaluator
from fedworth.evaluators.test_set import TestSet
from fedworth.evaluators.tracing import trace_perceptron
from fedworth.evaluators.tuning import tune
from fedworth.mixtures import Mixtures


@torch.no_grad()
def choose_evaluator(network: Network, test: TestSet, metric: MetricFactory, ends: Mixtures) -> Evaluator:
    """`ends` are the initial and the final model."""
    tune(network, test.batches[0])
    expected = torch.stack(list(plain_outputs(network, test, ends)))
    for name, outputs in zip(("initial", "final"), expected, strict=True):
        if not outputs.isfinite().all():
            raise FedworthError(f"The run's {name} model gives non-finite outputs on the test set.")
    scorer = metric(test, expected)

    varying = [*ends.span.shapes, *(ends.apart.span.shapes if ends.apart else ())]
    perceptron = None
    if not network.prepares_for_eval:
        with network.fixed_randomness():
            perceptron = trace_perceptron(network.module, network.tensors, test.batches, varying)
    if perceptron and all(key in ends.span.shapes or key not in varying for key in perceptron.tensors()):
        tuned = PerceptronEvaluator(network, test, scorer, expected, perceptron)
        # Tracing cannot see arithmetic done outside torch.
        if _reproduces(tuned, ends, expected):
            return tuned
    return GeneralEvaluator(network, test, scorer, expected)


def _reproduces(evaluator: Evaluator, models: Mixtures, expected: Tensor) -> bool:
    allowed = 1e-4 * expected.abs().amax((1, 2), keepdim=True)
    return all(
        block.values.shape[1] == expected.shape[1]
        and ((block.values - expected[block.models, :, block.rows]).abs() <= allowed[block.models]).all()
        for block in evaluator.outputs(models)
    )
