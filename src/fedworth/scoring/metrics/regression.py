"""Metrics of regression models."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import Kind, Metric, add_to, whole_and_without_each
from fedworth.scoring.task import Task


class MeanSquare(Metric):
    """The mean over rows and outputs."""

    name = "squared-error"
    kind: Kind = "numbers"
    higher_is_better, sums_rows = False, True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.state_shape = (task.layout.channels, self.fold_count)
        counts = self.new_state(1).double()
        for targets in task.targets():
            self.add(counts, torch.ones_like(targets.labels)[None], targets)
        self.counts = self.sums(counts)

    def error(self, differences: Tensor) -> Tensor:
        return differences.square_()

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        self.add(state, self.error(outputs.sub_(targets.labels.to(outputs))), targets)

    def add(self, state: Tensor, values: Tensor, targets: Targets) -> None:
        add_to(state.flatten(0, 1), self.groups[targets.rows], values.flatten(0, 1))

    def sums(self, state: Tensor) -> Tensor:
        """[models, 1 + folds, channels]"""
        return whole_and_without_each(state.mT)

    def compute(self, state: Tensor) -> Tensor:
        return (self.sums(state) / self.counts).mean(2)


class MeanAbsolute(MeanSquare):
    name = "absolute-error"

    def error(self, differences: Tensor) -> Tensor:
        return differences.abs_()


class R2(MeanSquare):
    """The mean over outputs, as in scikit-learn."""

    name = "r2"
    higher_is_better = per_channel = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        origin, moments = next(task.targets()).labels[:, :1].to(task.dtype), self.new_state(2).double()
        for targets in task.targets():
            shifted = targets.labels.to(task.dtype).double() - origin
            self.add(moments, torch.stack([shifted, shifted.square()]), targets)
        first, second = self.sums(moments)
        if not second[0].all():
            raise FedworthError(
                "R² is undefined on this test set, where a target never varies. Use the metric squared-error."
            )
        spread = second - first.square() / self.counts[0]
        # Where one fold holds all the variation, the whole set's stands in.
        self._spread = torch.where(spread > 1e-9 * spread[:1], spread, spread[:1])

    def compute(self, state: Tensor) -> Tensor:
        return 1 - (self.sums(state) / self._spread).mean(2)
