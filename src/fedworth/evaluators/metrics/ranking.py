"""The area under the ROC curve."""

import numpy as np
import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.evaluators.metrics.base import sum_by, whole_and_without_each
from fedworth.evaluators.metrics.classification import Classification
from fedworth.evaluators.test_set import TestSet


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
        areas = torch.stack([self._area(observed[:, i], self._places == i) for i in range(self.kept)], dim=1)
        return self._with_parts(areas.expand(-1, len(self._present), -1), len(self._present))

    def _area(self, ratings: Tensor, positive: Tensor) -> Tensor:
        """[1 + folds, models]. A fold's effect is taken to first order, as in DeLong et al. (1988)."""
        positives, negatives = ratings[positive].T.contiguous(), ratings[~positive].T.contiguous()
        wins, losses = _part_below(negatives, positives), 1 - _part_below(positives, negatives)
        area = wins.mean(0, keepdim=True)
        for placements, folds in [
            (wins - area, self._folds[positive]),
            (losses - area, self._folds[~positive]),
        ]:
            rows = whole_and_without_each(folds.bincount(minlength=self.fold_count))
            area = (
                area
                + whole_and_without_each(sum_by(folds, self.fold_count, placements))
                / rows.clamp_min(1)[:, None]
            )
        return area


def _part_below(others: Tensor, ratings: Tensor) -> Tensor:
    """[rows, models]: the part of `others` below each rating, counting a tie as half."""
    # NumPy's sort is many times quicker than torch's on the CPU.
    ordered = others.sort().values if others.is_cuda else torch.from_numpy(np.sort(others.numpy()))
    twice = torch.searchsorted(ordered, ratings) + torch.searchsorted(ordered, ratings, right=True)
    return twice.T.double() / (2 * others.shape[1])
