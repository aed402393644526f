"""From a model's outputs to its score, with and without each fold of the test set."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.evaluators.test_set import TestSet


class Metric(ABC):
    """Works in two steps, so that outputs can be thrown away block by block."""

    name: str
    kept = 1  # numbers that `observe` keeps for each model and row

    @abstractmethod
    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        """`outputs` are the initial and final models', [2, outputs, rows], to tell their kind by."""

    @abstractmethod
    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        """[models, outputs, rows] to [models, kept, rows]. It may overwrite `outputs`."""

    @abstractmethod
    def scores(self, observed: Tensor) -> Tensor:
        """[rows, kept, models] to [models, 1 + folds], as `Game.scores` wants them."""


class Accuracy(Metric):
    name = "accuracy"

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        self._labels = _class_labels(test.labels, max(2, outputs.shape[1])).to(outputs.device)
        self._folds, self._fold_count = test.folds.to(outputs.device), test.fold_count
        # A single output is a logit, unless the model ends in a sigmoid.
        self._threshold = 0.5 if outputs.min() >= 0 and outputs.max() <= 1 else 0.0

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        labels = self._labels[rows].expand(len(outputs), 1, -1)
        if outputs.shape[1] == 1:
            return (outputs > self._threshold) == labels
        # Several times quicker than argmax, which is needed only to break ties.
        own = outputs.gather(1, labels)
        rival = outputs.scatter_(1, labels, -torch.inf).amax(1, keepdim=True)
        correct = own > rival
        tied = (own == rival).any(2).flatten().nonzero().flatten()
        if len(tied):
            restored = outputs[tied].scatter_(1, labels[tied], own[tied])
            correct[tied] = restored.max(1, keepdim=True).indices == labels[tied]
        return correct

    def scores(self, observed: Tensor) -> Tensor:
        correct = observed.new_zeros(self._fold_count, observed.shape[2]).index_add_(
            0, self._folds, observed[:, 0]
        )
        return (_whole_and_without_each(correct) / _whole_and_without_each(self._folds.bincount())[:, None]).T


METRICS: dict[str, type[Metric]] = {"accuracy": Accuracy}


def _whole_and_without_each(by_fold: Tensor) -> Tensor:
    whole = by_fold.double().sum(0, keepdim=True)
    return torch.cat([whole, whole - by_fold])


def _class_labels(labels: Tensor, classes: int) -> Tensor:
    """Class numbers, from numbers of any type, a column of them, or one-hot rows."""
    table = labels.reshape(len(labels), -1).double()
    if table.shape[1] > 1:
        one_hot = ((table == 1).sum(1) == 1).all() and ((table == 0) | (table == 1)).all()
        if table.shape[1] != classes or not one_hot:
            raise FedworthError(
                f"Labels of shape {list(labels.shape)} must be one-hot over the model's {classes} classes."
            )
        return table.argmax(1)
    numbers = table[:, 0]
    strays = numbers[(numbers != numbers.round()) | (numbers < 0) | (numbers >= classes)]
    if len(strays):
        raise FedworthError(
            f"The test set has the label {strays[0]:g}, but the model's classes are 0 to {classes - 1}."
        )
    return numbers.long()
