"""Metrics of classifiers that come down to sums over rows."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.metrics.base import Metric, sum_by, whole_and_without_each
from fedworth.scoring.test_set import TestSet

_MOST_CLASSES_SHOWN = 1000


class Classification(Metric):
    """The outputs are logits or probabilities: one for each class, or a single one for class 1 of two."""

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        super().__init__(test, outputs)
        self._class_count = max(2, outputs.shape[1])
        self._labels = _class_labels(test.labels, self._class_count).to(outputs.device)
        self._present, self._places = self._labels.unique(return_inverse=True)
        self.classes = tuple(self._present.tolist()) if len(self._present) <= _MOST_CLASSES_SHOWN else ()
        sums_to_one = outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < 1e-4).all())
        self._probabilities = sums_to_one and bool(outputs.min() >= 0 and outputs.max() <= 1)
        self._counts = self._by_class(torch.ones_like(outputs[0, :1].T))

    def _by_class(self, values: Tensor) -> Tensor:
        """Sums [1 + folds, classes present, models] of values [rows, models]."""
        cells = sum_by(
            self._folds * len(self._present) + self._places, self.fold_count * len(self._present), values
        )
        return whole_and_without_each(cells.view(self.fold_count, len(self._present), -1))

    def _with_parts(self, by_class: Tensor, divisor: Tensor | int) -> Tensor:
        """`scores` from each class's term, [1 + folds, classes present, models]."""
        parts = (by_class / divisor)[0, : len(self.classes)]
        return torch.cat([(by_class.sum(1, keepdim=True) / divisor)[:, 0], parts])

    def _logits(self, outputs: Tensor) -> Tensor:
        """One for each class, whatever the model gives."""
        single = outputs.shape[1] == 1
        if self._probabilities:
            chances = torch.cat([1 - outputs, outputs], dim=1) if single else outputs
            return chances.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        return torch.cat([torch.zeros_like(outputs), outputs], dim=1) if single else outputs


class Accuracy(Classification):
    name = "accuracy"
    needs_only_guesses = True

    def observe_guesses(self, guesses: Tensor, rows: slice) -> Tensor:
        return guesses.eq_(self._labels[rows].to(guesses))

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        outputs = self._logits(outputs) if outputs.shape[1] == 1 else outputs
        labels = self._labels[rows].expand(len(outputs), 1, -1)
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
        return self._with_parts(self._by_class(observed[:, 0]), self._counts.sum(1, keepdim=True))


class BalancedAccuracy(Accuracy):
    """The mean recall of the classes in the test set."""

    name = "balanced-accuracy"

    def scores(self, observed: Tensor) -> Tensor:
        recall = self._by_class(observed[:, 0]) / self._counts
        # A class that lies wholly in one fold keeps its recall without it.
        return self._with_parts(torch.where(self._counts > 0, recall, recall[:1]), len(self._present))


class MacroF1(Classification):
    """The mean F1 of the classes that are in the test set or predicted, as in scikit-learn."""

    name = "macro-f1"
    needs_only_guesses = True

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        return self._logits(outputs).max(1, keepdim=True).indices

    def scores(self, observed: Tensor) -> Tensor:
        guesses = observed[:, 0].long()
        hits = self._by_class((guesses == self._labels[:, None]).to(observed.dtype))
        cells = observed.new_zeros(self.fold_count * self._class_count, guesses.shape[1])
        cells.scatter_add_(
            0, self._folds[:, None] * self._class_count + guesses, cells.new_ones(1).expand_as(guesses)
        )
        mentions = whole_and_without_each(cells.view(self.fold_count, self._class_count, -1))
        mentions[:, self._present] += self._counts
        f1 = 2 * hits / mentions[:, self._present].clamp_min(1)
        return self._with_parts(f1, (mentions > 0).sum(1, keepdim=True))


class LogLoss(Classification):
    name = "log-loss"
    higher_is_better = False

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        return -self._logits(outputs).log_softmax(1).gather(1, self._labels[rows].expand(len(outputs), 1, -1))

    def scores(self, observed: Tensor) -> Tensor:
        return self._with_parts(self._by_class(observed[:, 0]), self._counts.sum(1, keepdim=True))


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
            + " For regression, use the metric r2 or squared-error." * (classes == 2)
        )
    return numbers.long()
