"""Harrell's concordance index, for models of the time to an event."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics.base import Kind, Metric, ratio, store
from fedworth.scoring.task import Task


class Concordance(Metric):
    """The part of the comparable pairs in which the earlier event has the higher output. A tie counts half.

    The output is a risk, as a Cox model gives. A label is (time, event), or a time if nothing is censored.
    """

    name = "c-index"
    kind: Kind = "survival"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.keep(1, task.test.rows)
        times, events = _times_and_events(task.all_targets().labels.double().cpu().numpy())
        # Whoever is censored at a time outlived those with an event at that time.
        groups = 2 * np.unique(times, return_inverse=True)[1] + ~events
        self._order = np.argsort(groups, kind="stable")
        self._groups, self._events = groups[self._order], events[self._order]
        self._folds = task.test.folds.numpy()[self._order]
        self._pairs = 2 * self._concordant(np.zeros(len(times)))
        if not self._pairs[0]:
            raise FedworthError("The c-index is undefined on this test set, where nobody outlives an event.")

    def update(self, state: Tensor, outputs: Tensor, targets: Targets) -> None:
        store(state, outputs, targets)

    def compute(self, state: Tensor) -> Tensor:
        found = torch.stack([self._concordant(risks[self._order]) for risks in state[:, 0].cpu().numpy()])
        return ratio(found, self._pairs[None])

    def _concordant(self, risks: NDArray[np.floating]) -> Tensor:
        """Twice the pairs in the right order, in all and without each fold."""
        from fedworth.kernels.concordance import earlier_and_lower

        ranks = np.unique(-risks, return_inverse=True)[1] + 1
        as_later = earlier_and_lower(self._groups, ranks, self._events)
        backwards = self._groups[::-1].copy(), ranks.max() + 1 - ranks[::-1], np.ones_like(self._events)
        as_earlier = earlier_and_lower(*backwards)[::-1] * self._events
        within = [
            earlier_and_lower(self._groups[rows], ranks[rows], self._events[rows]).sum()
            for rows in (self._folds == fold for fold in range(self.fold_count))
        ]
        touching = np.bincount(self._folds, as_later + as_earlier) - within
        return torch.from_numpy(as_later.sum() - np.concatenate([[0], touching]))


def _times_and_events(labels: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    if len(labels) == 1:
        return labels[0], np.ones(labels.shape[1], bool)
    binary = [np.isin(column, (0, 1)).all() for column in labels]
    if len(labels) != 2 or not any(binary):
        raise FedworthError(
            "The c-index needs labels of two columns: the time, and 1 for an event or 0 if it was censored."
        )
    event = int(binary[1])
    return labels[1 - event], labels[event] == 1
