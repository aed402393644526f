"""Metrics of how far each class's predicted and true items overlap."""

import torch
from torch import Tensor

from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import Kind, add_to, whole_and_without_each
from fedworth.scoring.metrics.classification import Classification
from fedworth.scoring.task import Task


class Overlap(Classification):
    """Counts each outcome's hits and predictions in each of `groups` of rows."""

    per_channel = sums_rows = needs_only_guesses = True

    def __init__(self, task: Task, groups: Tensor) -> None:
        super().__init__(task)
        self.groups, self._width = groups, self.outcomes + 1
        self.state_shape = (2, (int(groups.max()) + 1) * self._width)
        truth = self.new_state(1)
        for targets in task.targets():
            self.update_reduced(truth, targets.labels[None], targets)
        self._actual = truth[:, 1].clone()

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        self.update_reduced(state, self.task.guesses(outputs), targets)

    def update_reduced(self, state: Tensor, guesses: Tensor, targets: Targets) -> None:
        guesses = guesses.long()
        cells = (self.outcome(guesses, targets) + self.groups[targets.rows] * self._width).flatten(1)
        add_to(state[:, 0], cells, (guesses == targets.labels).flatten(1))
        add_to(state[:, 1], cells, cells.new_ones(1).expand_as(cells))

    def counts(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Hits, and predicted plus true items. Each is [models, groups, outcomes]."""
        hits, mentions = (
            each.double().view(len(state), -1, self._width)[..., :-1]
            for each in (state[:, 0], state[:, 1] + self._actual)
        )
        return hits, mentions

    def positive(self) -> Tensor:
        """The outcomes that are a yes, or a class other than 0."""
        outcomes = torch.arange(self.outcomes, device=self.task.device)
        return outcomes % 2 == 1 if self.multi_label else outcomes > 0


class MacroF1(Overlap):
    """The mean F1 of the classes that are in the test set or predicted, as in scikit-learn."""

    name = "macro-f1"

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.folds)

    def compute(self, state: Tensor) -> Tensor:
        hits, mentions = map(whole_and_without_each, self.counts(state))
        counted = self.positive().expand_as(hits) if self.multi_label else mentions > 0
        f1 = 2 * hits / mentions.clamp_min(1) * counted
        return self.with_parts(f1 / counted.sum(2, keepdim=True).clamp_min(1))


class Dice(Overlap):
    """The mean over images and foreground classes. Empty against empty scores 1."""

    name = "dice"
    kind: Kind = "masks"

    def __init__(self, task: Task) -> None:
        super().__init__(task, torch.arange(task.test.rows, device=task.device))
        self._foreground = self.positive()
        self._foreground[-1] &= not task.layout.hard
        ids = self._foreground.nonzero().flatten()
        self.classes = tuple((ids // 2 if self.multi_label else ids).tolist())

    def jump(self) -> float:
        return 1 / self.task.test.rows

    def extrapolated(self, start: Tensor, end: Tensor, factor: float) -> Tensor:
        """It is the images' scores that add up, and not their counts."""
        return self.compute(start).lerp(self.compute(end), factor)

    def overlap(self, hits: Tensor, mentions: Tensor) -> Tensor:
        return 2 * hits / mentions

    def compute(self, state: Tensor) -> Tensor:
        hits, mentions = (each[..., self._foreground] for each in self.counts(state))
        by_image = self.overlap(hits, mentions).where(mentions > 0, 1)
        by_fold = by_image.new_zeros(len(state), by_image.shape[2], self.fold_count)
        add_to(by_fold.flatten(0, 1), self.task.folds, by_image.mT.flatten(0, 1))
        sums = whole_and_without_each(by_fold.mT)
        images = whole_and_without_each(self.task.folds.bincount()[None, :, None])
        terms = sums / images / sums.shape[2]
        return torch.cat([terms.sum(2), terms[:, 0]], dim=1)


class Iou(Dice):
    """Intersection over union, averaged as `Dice` is."""

    name = "iou"

    def overlap(self, hits: Tensor, mentions: Tensor) -> Tensor:
        return hits / (mentions - hits)
