"""Metrics of how well a classifier ranks each class against the rest."""

from abc import abstractmethod

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import add_to, store, whole_and_without_each
from fedworth.scoring.metrics.classification import Classification
from fedworth.scoring.task import Task

_STEP = 256  # above the number of folds
_CACHED_NUMBERS = 2**17


class Ranking(Classification):
    """The mean over the classes that the test set has items both in and out of."""

    per_channel = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        present = self.totals > 0
        if self.multi_label:
            self._ranked = present.view(-1, 2).all(1).nonzero().flatten()
        else:
            self._ranked = present.nonzero().flatten()[int(self.outcomes == 2) :]
        if not len(self._ranked) or present.sum() < 2:
            same = "never vary" if self.multi_label else f"are all {int(present.nonzero()[0])}"
            raise FedworthError(
                f"The metric {self.name} is undefined on this test set, whose labels {same}. "
                "Add rows of another class, or use another metric."
            )
        self.keep(len(self._ranked), task.starts[-1])
        self._labels, rows, _ = task.all_targets()
        self._folds = task.folds[rows]

    @abstractmethod
    def area(self, positives: Tensor, negatives: Tensor, folds: Tensor) -> Tensor:
        """[models, 1 + folds]. `negatives` are sorted and carry their folds. `folds` are the others'."""

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        if self.multi_label or outputs.shape[1] == 1:
            return store(state, outputs[:, self._ranked] if self.multi_label else outputs, targets)
        logits = self.logits(outputs)
        if self.outcomes == 2:
            return store(state, logits[:, 1:] - logits[:, :1], targets)
        # Log odds rank as probabilities do, but never round to a tie at 1.
        best = logits.max(1, keepdim=True)
        odds = logits.log_softmax(1)
        rest = logits.scatter(1, best.indices, -torch.inf).logsumexp(1, keepdim=True)
        odds = odds - torch.log1p(-odds.exp().clamp(max=0.5))
        return store(state, odds.scatter_(1, best.indices, best.values - rest)[:, self._ranked], targets)

    def compute(self, state: Tensor) -> Tensor:
        terms = state.new_zeros(len(state), 1 + self.fold_count, self.outcomes, dtype=torch.float64)
        at_once = (
            len(state)
            if state.is_cuda
            else max(1, min(16, 2**22 // state.shape[2]), _CACHED_NUMBERS // state.shape[2])
        )
        for place, label in enumerate(self._ranked.tolist()):
            labels = self._labels[label if self.multi_label else 0]
            positive = labels == (1 if self.multi_label else label)
            ins, outs = (flags.nonzero().flatten() for flags in (positive, ~positive & (labels >= 0)))
            areas = [
                # Each negative carries its fold through the sort, in the lowest bits.
                self.area(
                    _ordinals(part.index_select(1, ins)),
                    _sorted(_ordinals(part.index_select(1, outs)).bitwise_or_(self._folds[outs])),
                    self._folds[ins],
                )
                for part in state[:, place].split(at_once)
            ]
            terms[:, :, 2 * label if self.multi_label else label] = torch.cat(areas) / len(self._ranked)
        if self.outcomes == 2:  # the one curve is that of both classes
            terms[:] = terms.mean(2, keepdim=True)
        return self.with_parts(terms)

    def _without_folds(self, whole: Tensor, influences: list[tuple[Tensor, Tensor]]) -> Tensor:
        """A fold's effect to first order, from the positives' and negatives' influences and folds."""
        area = whole
        for influence, folds in influences:
            sums = influence.new_zeros(len(whole), self.fold_count)
            add_to(sums, folds, influence)
            rows = whole_and_without_each(folds[:1].flatten().bincount(minlength=self.fold_count)[None])
            total = whole_and_without_each(sums)
            area = area + (total * rows[:, :1] - total[:, :1] * rows) / rows.clamp_min(1)
        return area


class Auroc(Ranking):
    """A fold's effect is taken to first order, as in DeLong et al. (1988)."""

    name = "auroc"

    def area(self, positives: Tensor, negatives: Tensor, folds: Tensor) -> Tensor:
        ends = torch.searchsorted(negatives, torch.cat([positives, positives + _STEP], dim=1))
        # Twice the pairs in the right order that each row is in, so that a tie counts as half.
        wins = ends.view(len(ends), 2, -1).sum(1)
        passed = ends.new_zeros(len(ends), negatives.shape[1] + 1).scatter_add_(
            1, ends, torch.ones_like(ends)
        )
        losses = ends.shape[1] - passed.cumsum_(1)[:, :-1]
        influences = [(wins, folds.expand_as(wins)), (losses, negatives & _STEP - 1)]
        pairs = 2 * positives.shape[1] * negatives.shape[1]
        return self._without_folds(wins.sum(1, keepdim=True).double(), influences) / pairs


class AveragePrecision(Ranking):
    """The mean precision at each positive, as in scikit-learn. Of two classes, 1 is the positive one."""

    name = "average-precision"

    def area(self, positives: Tensor, negatives: Tensor, folds: Tensor) -> Tensor:
        positives = _sorted(positives.bitwise_or_(folds))
        count, thresholds = positives.shape[1], positives & -_STEP
        hits = (count - torch.searchsorted(positives, thresholds)).double()
        misses = (negatives.shape[1] - torch.searchsorted(negatives, thresholds)).double()
        precision = hits / (hits + misses)
        whole = precision.mean(1, keepdim=True)

        def passed_on(effect: Tensor, items: Tensor) -> Tensor:
            """An item changes the precision at every threshold that it reaches."""
            reached = torch.searchsorted(thresholds, items, right=True)
            return torch.nn.functional.pad((effect / (hits + misses)).cumsum(1), (1, 0)).gather(1, reached)

        own = (precision - whole + passed_on(1 - precision, positives)) / count
        others = -passed_on(precision, negatives) / count
        influence, owners = (
            torch.cat([own, others], dim=1),
            torch.cat([positives, negatives], dim=1) & _STEP - 1,
        )
        return self._without_folds(whole, [(influence, owners)])


def _ordinals(ratings: Tensor) -> Tensor:
    """Multiples of _STEP, in the order of the ratings as float32."""
    bits = (ratings.float().contiguous() + 0.0).view(torch.int32)  # adding 0 makes −0 equal to it
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(2**31 - 1)).long().mul_(_STEP)


def _sorted(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort().values
    rows.numpy().sort()  # many times quicker than torch's on the CPU
    return rows
