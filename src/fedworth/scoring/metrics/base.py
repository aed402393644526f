"""What a metric is."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedworth.scoring.test_set import TestSet


class Metric(ABC):
    """Works in two steps, so that outputs can be thrown away block by block.

    It is made from the test set and the initial and final models' outputs, [2, outputs, rows],
    which show what kind of model this is.
    """

    name: str
    higher_is_better = True
    needs_only_guesses = False  # whether the best class is all that it takes from the outputs
    kept = 1  # numbers that `observe` keeps for each model and row
    classes: tuple[int, ...] = ()  # those that the score is broken down by

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        self.fold_count, self._folds = test.fold_count, test.folds.to(outputs.device)

    @abstractmethod
    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        """[models, outputs, rows] to [models, kept, rows]. It may overwrite `outputs`."""

    def observe_guesses(self, guesses: Tensor, rows: slice) -> Tensor:
        """`observe`, from the best class alone: [models, 1, rows]."""
        return guesses

    @abstractmethod
    def scores(self, observed: Tensor) -> Tensor:
        """[rows, kept, models] to [1 + folds + classes, models].

        First the score, then the score without each fold, then each class's part of the score.
        """


def whole_and_without_each(by_fold: Tensor) -> Tensor:
    """Sums [folds, ...] to [1 + folds, ...]."""
    whole = by_fold.double().sum(0, keepdim=True)
    return torch.cat([whole, whole - by_fold])


def sum_by(groups: Tensor, count: int, values: Tensor) -> Tensor:
    """Add up the rows of `values` in each of `count` groups."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, groups, values)
