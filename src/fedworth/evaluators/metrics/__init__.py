"""From a model's outputs to its score, with and without each fold of the test set."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedworth.errors import choose
from fedworth.evaluators.metrics.base import Metric
from fedworth.evaluators.metrics.classification import Accuracy, BalancedAccuracy, LogLoss, MacroF1
from fedworth.evaluators.metrics.custom import Function, OwnMetric
from fedworth.evaluators.metrics.ranking import Auroc
from fedworth.evaluators.metrics.regression import R2, MeanSquare
from fedworth.evaluators.test_set import TestSet
from fedworth.policy.terms import spelled_out

MetricChoice = str | Function
MetricFactory = Callable[[TestSet, Tensor], Metric]

_BUILT_IN: list[type[Metric]] = [Accuracy, BalancedAccuracy, MacroF1, Auroc, LogLoss, R2, MeanSquare]
METRICS = {metric.name: metric for metric in _BUILT_IN}

__all__ = ["METRICS", "Metric", "MetricChoice", "MetricFactory", "find_metric"]


def find_metric(metric: MetricChoice) -> MetricFactory:
    if callable(metric):
        return partial(OwnMetric, function=metric)
    return choose("metric", spelled_out(metric), METRICS)
