"""Metrics of regression models."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.metrics.base import Metric, sum_by, whole_and_without_each
from fedworth.scoring.test_set import TestSet


class MeanSquare(Metric):
    """The mean over rows and outputs."""

    name = "squared-error"
    higher_is_better = False

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        super().__init__(test, outputs)
        self._targets = test.labels.reshape(test.rows, -1).to(outputs)
        self.kept = outputs.shape[1]
        if self._targets.shape[1] != self.kept:
            raise FedworthError(
                f"The metric {self.name} needs a target for each output, but a row has {self.kept} outputs "
                f"and {self._targets.shape[1]} targets. For a classifier, use a metric such as accuracy."
            )
        self._rows = self._sums(torch.ones_like(self._targets))

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        return outputs.sub_(self._targets[rows].T).square_()

    def scores(self, observed: Tensor) -> Tensor:
        return (self._sums(observed) / self._rows[:, :, None]).mean(1)

    def _sums(self, values: Tensor) -> Tensor:
        return whole_and_without_each(sum_by(self._folds, self.fold_count, values))


class R2(MeanSquare):
    """The mean over outputs, as in scikit-learn."""

    name = "r2"
    higher_is_better = True

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        super().__init__(test, outputs)
        if (self._targets == self._targets[0]).all(0).any():
            raise FedworthError(
                "R² is undefined on this test set, where a target never varies. Use the metric squared-error."
            )
        centred = self._targets.double() - self._targets.double().mean(0)
        spread = self._sums(centred.square()) - self._sums(centred).square() / self._rows
        # Where one fold holds all the variation, the whole set's stands in.
        self._spread = torch.where(spread > 1e-9 * spread[:1], spread, spread[:1])

    def scores(self, observed: Tensor) -> Tensor:
        return 1 - (self._sums(observed) / self._spread[:, :, None]).mean(1)
