"""From a model's outputs to its score, with and without each fold of the test set."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedworth.errors import choose
from fedworth.policy.terms import spelled_out
from fedworth.scoring.metrics.base import Metric
from fedworth.scoring.metrics.classification import Accuracy, BalancedAccuracy, LogLoss, MacroF1
from fedworth.scoring.metrics.custom import Function, OwnMetric
from fedworth.scoring.metrics.ranking import Auroc
from fedworth.scoring.metrics.regression import R2, MeanSquare
from fedworth.scoring.test_set import TestSet

MetricChoice = str | Function
MetricFactory = Callable[[TestSet, Tensor], Metric]

_BUILT_IN: list[type[Metric]] = [Accuracy, BalancedAccuracy, MacroF1, Auroc, LogLoss, R2, MeanSquare]
METRICS = {metric.name: metric for metric in _BUILT_IN}

__all__ = ["METRICS", "Metric", "MetricChoice", "MetricFactory", "find_metric"]


def find_metric(metric: MetricChoice) -> MetricFactory:
    if callable(metric):
        return partial(OwnMetric, function=metric)
    return choose("metric", spelled_out(metric), METRICS)
