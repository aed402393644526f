"""From a model's outputs to its score, with and without each fold of the test set."""

from typing import Any

from fedworth.errors import choose
from fedworth.policy.terms import spelled_out
from fedworth.scoring.metrics.base import Metric, MetricSpec
from fedworth.scoring.metrics.classification import Accuracy, BalancedAccuracy, Brier, LogLoss, Perplexity
from fedworth.scoring.metrics.custom import own_metric
from fedworth.scoring.metrics.overlap import Dice, Iou, MacroF1
from fedworth.scoring.metrics.ranking import Auroc, AveragePrecision
from fedworth.scoring.metrics.regression import R2, MeanAbsolute, MeanSquare
from fedworth.scoring.metrics.survival import Concordance

MetricChoice = Any  # a name, a function of outputs and labels, or a metric of scikit-learn or torchmetrics

_BUILT_IN: list[type[Metric]] = [
    *(Accuracy, BalancedAccuracy, MacroF1, Auroc, AveragePrecision, LogLoss, Perplexity, Brier),
    *(Dice, Iou, R2, MeanSquare, MeanAbsolute, Concordance),
]
METRICS = {metric.name: metric.spec() for metric in _BUILT_IN}

__all__ = ["METRICS", "Metric", "MetricChoice", "MetricSpec", "find_metric"]


def find_metric(metric: MetricChoice) -> MetricSpec:
    return own_metric(metric) if callable(metric) else choose("metric", spelled_out(metric), METRICS)
