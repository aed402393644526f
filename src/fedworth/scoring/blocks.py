"""Outputs, in the pieces that a metric takes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics import Metric


class Block(NamedTuple):
    models: slice
    outputs: Tensor  # as the metric's `update` takes them
    targets: Targets | None  # None if `outputs` are sums that add to each model's state
    is_reduced: bool = False  # as its `update_reduced` does. NaN stands for outputs that were not finite


def batch_blocks(metric: Metric, models: slice, number: int, outputs: Tensor) -> Iterator[Block]:
    """`outputs` are [models, rows, ...] for the batch with that `number`."""
    task = metric.task
    if metric.whole_rows:
        batch = task.test.batches[number]
        rows = torch.arange(batch.rows.start, batch.rows.stop)
        yield Block(models, outputs, Targets(task.layout.aligned_labels(batch), rows, batch.start))
    else:
        yield from (Block(models, *pair) for pair in task.chunks(number, task.layout.by_item(outputs)))
