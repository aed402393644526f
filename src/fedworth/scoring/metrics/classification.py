"""Metrics of classifiers that are means over rows, tokens or pixels."""

from abc import abstractmethod

import torch
from torch import Tensor

from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import Kind, Metric, add_to, ratio, whole_and_without_each
from fedworth.scoring.reading import IGNORED
from fedworth.scoring.task import Task

_MOST_CLASSES_SHOWN = 1000


class Classification(Metric):
    """The outputs are logits or probabilities: one for each class, or a single one for class 1 of two.

    With several labels in a row, channel c is a question of its own, with the outcomes 2c and 2c + 1.
    """

    kind: Kind = "classes"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.multi_label = task.layout.multi_label
        self.outcomes = 2 * task.layout.channels if self.multi_label else max(2, task.layout.channels)
        totals = sum(
            self.outcome(t.labels, t).flatten().bincount(minlength=self.outcomes + 1) for t in task.targets()
        )
        self.totals = torch.as_tensor(totals)[:-1]
        self._shown = (self._by_class(self.totals) > 0).nonzero().flatten()
        self.classes = tuple(self._shown.tolist()) if len(self._shown) <= _MOST_CLASSES_SHOWN else ()

    def jump(self) -> float:
        present = self.totals[self.totals > 0]
        items = len(present) * present.min() if self.per_channel else present.sum()
        return self.higher_is_better / int(items)

    def outcome(self, classes: Tensor, targets: Targets) -> Tensor:
        """Class numbers [..., channels or 1, items] as outcomes. An ignored label is one past the last."""
        if not self.multi_label:
            return classes
        offsets = 2 * torch.arange(len(targets.labels), device=classes.device)[:, None]
        return (classes + offsets).masked_fill_(targets.labels == IGNORED, self.outcomes)

    def logits(self, outputs: Tensor) -> Tensor:
        """[models, classes, items], whatever the model gives. Several labels in a row become more items."""
        outputs = outputs.flatten(1)[:, None] if self.multi_label else outputs
        single = outputs.shape[1] == 1
        if self.task.probabilities:
            chances = torch.cat([1 - outputs, outputs], dim=1) if single else outputs
            return chances.clamp_min(torch.finfo(outputs.dtype).tiny).log()
        return torch.cat([torch.zeros_like(outputs), outputs], dim=1) if single else outputs

    def with_parts(self, terms: Tensor) -> Tensor:
        """What `compute` returns, from each outcome's term of the score, [models, 1 + folds, outcomes]."""
        parts = self._by_class(terms[:, 0])[:, self._shown] if self.classes else terms[:, 0, :0]
        return torch.cat([terms.sum(2), parts], dim=1)

    def _by_class(self, by_outcome: Tensor) -> Tensor:
        return by_outcome.unflatten(-1, (-1, 2)).sum(-1) if self.multi_label else by_outcome


class ItemMean(Classification):
    """The mean of a figure for each item."""

    sums_rows = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # With a large vocabulary, sums for each word would take more room than they are worth.
        self._pooled = not self.classes and not self.per_channel and not self.multi_label
        self._width = 1 + (1 if self._pooled else self.outcomes)
        self.state_shape = (self.fold_count * self._width,)
        counts = self.new_state(1)
        for targets in task.targets():
            self.add(counts, torch.ones_like(targets.labels)[None], targets)
        self.counts = self.sums(counts)

    @abstractmethod
    def measure(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[models, 1, items], from `labels` in that shape."""

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        labels = targets.labels.clamp_min(0).flatten().expand(len(outputs), 1, -1)
        self.add(state, self.measure(outputs, labels), targets)

    def add(self, state: Tensor, values: Tensor, targets: Targets) -> None:
        cells = self.groups[targets.rows] * self._width
        cells = cells if self._pooled else cells + self.outcome(targets.labels, targets)
        add_to(state, cells.flatten(), values.flatten(1))

    def sums(self, state: Tensor) -> Tensor:
        """[models, 1 + folds, outcomes]"""
        return whole_and_without_each(state.view(len(state), self.fold_count, -1)[..., :-1])

    def compute(self, state: Tensor) -> Tensor:
        return self.with_parts(ratio(self.sums(state), self.counts.sum(2, keepdim=True)))


class Accuracy(ItemMean):
    name = "accuracy"
    needs_only_guesses = True

    def update_reduced(self, state: Tensor, guesses: Tensor, targets: Targets) -> None:
        self.add(state, guesses.eq_(targets.labels.to(guesses)), targets)

    def measure(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.multi_label or outputs.shape[1] == 1:
            return self.task.guesses(outputs).flatten(1)[:, None] == labels
        # Several times quicker than argmax, which is needed only to break ties.
        own = outputs.gather(1, labels)
        rival = outputs.scatter_(1, labels, -torch.inf).amax(1, keepdim=True)
        correct = own > rival
        tied = (own == rival).any(2).flatten().nonzero().flatten()
        if len(tied):
            restored = outputs[tied].scatter_(1, labels[tied], own[tied])
            correct[tied] = restored.max(1, keepdim=True).indices == labels[tied]
        return correct


class BalancedAccuracy(Accuracy):
    """The mean recall of the classes in the test set."""

    name = "balanced-accuracy"
    per_channel = True

    def compute(self, state: Tensor) -> Tensor:
        return self.with_parts(ratio(self.sums(state), self.counts) / (self.totals > 0).sum())


class LogLoss(ItemMean):
    name = "log-loss"
    higher_is_better = False

    def update_reduced(self, state: Tensor, losses: Tensor, targets: Targets) -> None:
        self.add(state, losses, targets)

    def measure(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -log_softmax(self.logits(outputs)).gather(1, labels)


class Perplexity(LogLoss):
    """e to the mean log-loss."""

    name = "perplexity"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.classes = ()

    def compute(self, state: Tensor) -> Tensor:
        return super().compute(state).exp()


class Brier(ItemMean):
    """The squared error of the probabilities: summed over the classes, and halved if there are two."""

    name = "brier"
    higher_is_better = False

    def measure(self, outputs: Tensor, labels: Tensor) -> Tensor:
        chances = log_softmax(self.logits(outputs)).exp_()
        errors = chances.square().sum(1, keepdim=True) - 2 * chances.gather(1, labels) + 1
        return errors / 2 if chances.shape[1] == 2 else errors


def log_softmax(logits: Tensor) -> Tensor:
    """Over the classes, without a copy into another memory layout if they are many."""
    classes_innermost = logits.stride(1) == 1 and logits.shape[1] >= 32
    return logits.mT.log_softmax(2).mT if classes_innermost else logits.log_softmax(1)
