"""The area under the ROC curve."""

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.metrics.base import whole_and_without_each
from fedworth.scoring.metrics.classification import Classification
from fedworth.scoring.test_set import TestSet

_STEP = 256  # above the number of folds
_CACHED_NUMBERS = 2**17


class Auroc(Classification):
    """Each class in the test set against the rest, by its probability, averaged."""

    name = "auroc"

    def __init__(self, test: TestSet, outputs: Tensor) -> None:
        super().__init__(test, outputs)
        if len(self._present) < 2:
            raise FedworthError(
                f"AUROC is undefined on this test set, whose labels are all {int(self._present[0])}. "
                "Add rows of another class, or use another metric."
            )
        # With two classes the two curves have the same area.
        self.kept = 1 if self._class_count == 2 else len(self._present)

    def observe(self, outputs: Tensor, rows: slice) -> Tensor:
        logits = self._logits(outputs)
        if self._class_count == 2:
            return logits[:, :1] - logits[:, 1:]
        # Log odds rank as probabilities do, but never round to a tie at 1.
        best = logits.max(1, keepdim=True)
        odds = logits.log_softmax(1)
        rest = logits.scatter(1, best.indices, -torch.inf).logsumexp(1, keepdim=True)
        odds = odds - torch.log1p(-odds.exp().clamp(max=0.5))
        return odds.scatter_(1, best.indices, best.values - rest)[:, self._present]

    def scores(self, observed: Tensor) -> Tensor:
        at_once = len(observed[0, 0]) if observed.is_cuda else max(16, _CACHED_NUMBERS // len(observed))
        by_class = [
            torch.cat([self._area(part, self._places == i) for part in observed[:, i].split(at_once, 1)], 1)
            for i in range(self.kept)
        ]
        areas = torch.stack(by_class, dim=1)
        return self._with_parts(areas.expand(-1, len(self._present), -1), len(self._present))

    def _area(self, ratings: Tensor, positive: Tensor) -> Tensor:
        """[1 + folds, models]. A fold's effect is taken to first order, as in DeLong et al. (1988)."""
        positives = _ordinals(ratings[positive])
        # Each negative carries its fold through the sort, in the lowest bits.
        negatives = _sorted(_ordinals(ratings[~positive]).bitwise_or_(self._folds[~positive]))
        ends = torch.searchsorted(negatives, torch.cat([positives, positives + _STEP], dim=1))
        # Twice the pairs in the right order that each row is in, so that a tie counts as half.
        wins = ends.view(len(ends), 2, -1).sum(1)
        passed = ends.new_zeros(len(ends), negatives.shape[1] + 1).scatter_add_(
            1, ends, torch.ones_like(ends)
        )
        losses = ends.shape[1] - passed.cumsum_(1)[:, :-1]

        pairs = 2 * positives.shape[1] * negatives.shape[1]
        area = whole = wins.sum(1).double() / pairs
        for counts, folds in [(wins, self._folds[positive].expand_as(wins)), (losses, negatives & _STEP - 1)]:
            sums = counts.new_zeros(len(counts), self.fold_count).scatter_add_(1, folds, counts)
            rows = whole_and_without_each(folds[0].bincount(minlength=self.fold_count))[:, None]
            shift = whole_and_without_each(sums.T) * counts.shape[1] / pairs - whole * rows
            area = area + shift / rows.clamp_min(1)
        return area


def _ordinals(ratings: Tensor) -> Tensor:
    """[models, rows]: multiples of _STEP, in the order of the ratings as float32."""
    bits = (ratings.T.float().contiguous() + 0.0).view(torch.int32)  # adding 0 makes −0 equal to it
    return bits.bitwise_xor_((bits >> 31).bitwise_and_(2**31 - 1)).long().mul_(_STEP)


def _sorted(rows: Tensor) -> Tensor:
    if rows.is_cuda:
        return rows.sort().values
    rows.numpy().sort()  # many times quicker than torch's on the CPU
    return rows
