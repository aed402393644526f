"""Choosing the quickest evaluator that gives the right answer."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.base import GeneralScorer, Scorer, plain_outputs
from fedworth.scoring.metrics import MetricFactory
from fedworth.scoring.network import Network
from fedworth.scoring.perceptron import PerceptronScorer
from fedworth.scoring.test_set import TestSet
from fedworth.scoring.tracing import trace_perceptron
from fedworth.scoring.tuning import tune
from fedworth.updates import ModelBatch


@torch.no_grad()
def choose_scorer(network: Network, test: TestSet, metric: MetricFactory, ends: ModelBatch) -> Scorer:
    """`ends` are the initial and the final model."""
    tune(network, test.batches[0])
    expected = torch.stack(list(plain_outputs(network, test, ends)))
    for name, outputs in zip(("initial", "final"), expected, strict=True):
        if not outputs.isfinite().all():
            raise FedworthError(f"The run's {name} model gives non-finite outputs on the test set.")
    scorer = metric(test, expected)

    varying = [*ends.matrix.shapes, *(ends.overrides.matrix.shapes if ends.overrides else ())]
    perceptron = None
    if not network.prepares_for_eval:
        with network.fixed_randomness():
            perceptron = trace_perceptron(network.module, network.tensors, test.batches, varying)
    if perceptron and all(key in ends.matrix.shapes or key not in varying for key in perceptron.tensors()):
        tuned = PerceptronScorer(network, test, scorer, expected, perceptron)
        # Tracing cannot see arithmetic done outside torch.
        if _reproduces(tuned, ends, expected):
            return tuned
    return GeneralScorer(network, test, scorer, expected)


def _reproduces(evaluator: Scorer, models: ModelBatch, expected: Tensor) -> bool:
    allowed = 1e-4 * expected.abs().amax((1, 2), keepdim=True)
    return all(
        block.values.shape[1] == expected.shape[1]
        and ((block.values - expected[block.models, :, block.rows]).abs() <= allowed[block.models]).all()
        for block in evaluator.outputs(models)
    )
