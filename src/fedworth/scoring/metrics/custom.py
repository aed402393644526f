"""A metric of the user's own."""

import math
from collections.abc import Callable
from typing import SupportsFloat

import torch
from torch import Tensor

from fedworth.errors import refusing
from fedworth.scoring.metrics.base import Metric
from fedworth.scoring.test_set import TestSet

Function = Callable[[Tensor, Tensor], SupportsFloat]
_FOLDS = 10  # each costs a call of the function


class OwnMetric(Metric):
    """`function(outputs, labels)`, on CPU tensors. A loss has the attribute `higher_is_better = False`."""

    def __init__(self, test: TestSet, outputs: Tensor, function: Function) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.higher_is_better = getattr(function, "higher_is_better", True) is not False
        self.kept, self.fold_count = outputs.shape[1], min(_FOLDS, test.fold_count)
        self._function, self._labels = function, test.labels
        # One output against one label each would otherwise broadcast to a square.
        self._shape = test.labels.shape if test.labels.numel() == outputs[0].numel() else outputs[0].T.shape
        folds = test.folds % self.fold_count
        self._subsets = [(folds != fold).nonzero().flatten() for fold in range(-1, self.fold_count)]
        self.scores(outputs.permute(2, 1, 0))

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        return outputs

    def scores(self, observed: Tensor) -> Tensor:
        models = [outputs.reshape(self._shape) for outputs in observed.cpu().permute(2, 0, 1)]
        return torch.tensor(
            [
                [self._score(outputs[rows], self._labels[rows]) for rows in self._subsets]
                for outputs in models
            ],
            dtype=torch.float64,
        ).T

    def _score(self, outputs: Tensor, labels: Tensor) -> float:
        problem = (
            f"The metric {self.name}(outputs, labels) fails on {len(labels)} of {len(self._labels)} test rows"
        )
        with refusing(problem, Exception):
            score = float(self._function(outputs, labels))
            if not math.isfinite(score):
                raise ValueError(f"it returns {score}")
        return score
