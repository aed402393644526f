"""Running a model on chosen rows of the test set."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Batch, joined
from fedworth.scoring.metrics import Metric
from fedworth.scoring.model import Model, agree
from fedworth.scoring.task import Task
from fedworth.updates import ModelBatch

_PROBED_ROWS = 16
_COPIED_NUMBERS = 2**25


class Picked(NamedTuple):
    batch: Batch
    places: Tensor  # of its rows, among those that were asked for


class _Pool(NamedTuple):
    rows: Batch
    form: object
    batch_size: int


class RowRunner:
    def __init__(self, model: Model, task: Task) -> None:
        self.model, self.task, self._batches = model, task, task.test.batches

    def rows_stand_alone(self) -> bool:
        """Whether a row gives the same outputs in other company. Batch statistics or dropout prevent it."""
        # Class numbers would hide a dependence on the batch wherever it turns no probed row.
        if self.task.layout.hard or not all(batch.divisible for batch in self._batches):
            return False
        whole = max(self._batches, key=len)
        rows = torch.arange(len(whole) // 2, len(whole), 1 + len(whole) // (2 * _PROBED_ROWS))
        try:
            expected = self.outputs(whole).clone()
            picked = self.picked(whole.start + rows)
            return all(agree(self.outputs(batch), expected[rows[places]]) for batch, places in picked)
        except FedworthError:
            return False

    def picked(self, rows: Tensor) -> Iterator[Picked]:
        """`rows`, in batches that are no larger than those they came from."""
        starts = torch.tensor([*(pool.rows.start for pool in self._pools), self.task.test.rows])
        for places in rows.argsort().split(max(pool.batch_size for pool in self._pools)):
            alike: dict[object, list[tuple[_Pool, Tensor]]] = {}
            cuts = pairwise(torch.searchsorted(rows[places], starts).tolist())
            for pool, (start, stop) in zip(self._pools, cuts, strict=True):
                if start < stop:
                    alike.setdefault(pool.form, []).append((pool, places[start:stop]))
            for parts in alike.values():
                whole = joined([pool.rows.select(rows[own] - pool.rows.start) for pool, own in parts])
                size = max(pool.batch_size for pool, _ in parts)
                yield from map(
                    Picked, whole.split(size), torch.cat([own for _, own in parts]).split(size), strict=True
                )

    def by_row(self, models: ModelBatch, rows: Tensor) -> Tensor:
        """Each model's outputs on its own of `rows`, as [models, channels, rows]. A row is one item."""
        task = self.task
        shape = len(rows), task.layout.channels, rows.shape[1]
        outputs = torch.empty(shape, dtype=task.dtype, device=task.device)
        for found, weights, own in zip(outputs, models.each(task.device), rows, strict=True):
            self.model.load(weights)
            for batch, places in self.picked(own):
                found[:, places] = self.outputs(batch).reshape(len(batch), -1).T
        return outputs

    def sums(self, metric: Metric, models: ModelBatch, rows: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each model's state over its own of `rows` alone, or one model's over each. NaN if not finite."""
        weights = models.each(self.task.device)
        for own in rows:
            if (state := next(weights, None)) is not None:
                self.model.load(state)
            yield self._sums(metric, own)

    def outputs(self, batch: Batch) -> Tensor:
        with self.model.fixed_randomness():
            return self.task.layout.aligned(self.model(batch)).to(self.task.dtype)

    def _sums(self, metric: Metric, rows: Tensor) -> Tensor:
        state: Tensor = metric.new_state(1)
        for batch, places in self.picked(rows):
            outputs = self.task.layout.by_item(self.outputs(batch)[None])
            if not outputs.sum().isfinite():
                return state.fill_(torch.nan)
            owners = rows[places].to(self.task.device)
            for part, targets in self.task.layout.chunks(batch, outputs, 0):
                metric.update(state, part, targets._replace(rows=owners[targets.rows - batch.start]))
        return state

    @cached_property
    def _pools(self) -> list[_Pool]:
        """Rows are picked sooner from one tensor, so a small test set is copied into as few as it can be."""
        small = sum(tensor.numel() for batch in self._batches for tensor in batch.inputs) <= _COPIED_NUMBERS
        runs = (list(run) for _, run in groupby(self._batches, lambda b: b.form if small else b.start))
        return [_Pool(joined(run), run[0].form, max(map(len, run))) for run in runs]
