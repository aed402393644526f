"""What a metric is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.layout import Targets
from fedworth.scoring.task import Task

Kind = Literal["classes", "masks", "numbers", "survival", "any"]  # what the labels must be
MOST_KEPT = 2**28  # numbers for one model, in a metric that must see all outputs at once


@dataclass(frozen=True)
class MetricSpec:
    """A metric before it has met a test set."""

    name: str
    build: Callable[[Task], Metric]
    kind: Kind
    per_channel: bool = False
    higher_is_better: bool = True
    built_in: bool = False


class Metric(ABC):
    """`update` adds a block of outputs to a state, and `compute` turns that into scores.

    So outputs are thrown away block by block, and most states are only sums for each fold and class.
    """

    name: str
    kind: Kind
    per_channel = False  # whether the score depends on which axis holds the channels
    higher_is_better = True
    needs_only_guesses = False  # whether the best class is all that it takes from the outputs
    whole_rows = False  # whether it takes a batch's outputs as [models, rows, ...], as the model gave them
    sums_rows = False  # whether the state of some rows is the sum of each one's
    classes: tuple[int, ...] = ()  # those that the score is broken down by
    state_shape: tuple[int, ...]  # for one model
    copies = 4  # of the state, in effect, that `compute` holds

    def __init__(self, task: Task) -> None:
        self.task, self.fold_count = task, task.test.fold_count
        self.groups = task.folds  # for each row, which part of the state's last axis its sums go to
        # float32 cannot count the voxels of a test set.
        self.state_dtype = task.dtype if task.layout.one_item else torch.float64

    @classmethod
    def spec(cls) -> MetricSpec:
        return MetricSpec(cls.name, cls, cls.kind, cls.per_channel, cls.higher_is_better, built_in=True)

    def new_state(self, models: int) -> Any:
        """Whatever it is, a slice of it is the state of those models."""
        return torch.zeros(models, *self.state_shape, dtype=self.state_dtype, device=self.task.device)

    @abstractmethod
    def update(self, state: Any, outputs: Tensor, targets: Targets) -> None:
        """Add `outputs`, [models, channels, items], which it may overwrite."""

    def update_reduced(self, state: Any, reduced: Tensor, targets: Targets) -> None:
        """`update`, from the one number that it takes from an item: its best class, or its loss."""
        raise NotImplementedError

    @abstractmethod
    def compute(self, state: Any) -> Tensor:
        """[models, 1 + folds + classes]: the score, the score without each fold, and each class's part."""

    def jump(self) -> float:
        """About the most that the score moves when one item's best class turns. A loss moves smoothly."""
        return 0.0

    def extrapolated(self, start: Tensor, end: Tensor, factor: float) -> Tensor:
        """`compute`, if `factor` times as many rows had changed as did between the two states."""
        if self.sums_rows:
            return self.compute(start.lerp(end, factor))
        return self.compute(start).lerp(self.compute(end), factor)

    def keep(self, *shape: int) -> None:
        """Have the state hold outputs themselves."""
        self.state_shape, self.state_dtype, self.copies = shape, self.task.dtype, 1
        if math.prod(shape) > MOST_KEPT:
            raise FedworthError(
                f"The metric {self.name} must hold {math.prod(shape):,} outputs at once, over the limit of "
                f"{MOST_KEPT:,}. Use fewer test rows, or a metric that works batch by batch, such as "
                "log-loss, dice or a torchmetrics Metric."
            )


def add_to(state: Tensor, cells: Tensor, values: Tensor) -> None:
    """Add `values`, [models, items], to the `cells` of `state`, [models, cells]."""
    if not (values.is_cuda and values.is_floating_point()):
        state.scatter_add_(1, cells.expand_as(values), values.to(state.dtype))
    # A GPU scatters in no fixed order, so fractions would round differently each time. These sort first.
    elif cells.ndim == 1:
        state.T.index_put_((cells,), values.T.to(state.dtype), accumulate=True)
    else:
        models = torch.arange(len(state), device=state.device)[:, None]
        state.index_put_((models, cells), values.to(state.dtype), accumulate=True)


def store(state: Tensor, values: Tensor, targets: Targets) -> None:
    """Put `values`, [models, kept, items], in their place among all items."""
    state[:, :, targets.start : targets.start + values.shape[2]] = values


def whole_and_without_each(by_fold: Tensor) -> Tensor:
    """Sums [models, folds, ...] to [models, 1 + folds, ...]."""
    whole = by_fold.double().sum(1, keepdim=True)
    return torch.cat([whole, whole - by_fold], dim=1)


def ratio(sums: Tensor, counts: Tensor) -> Tensor:
    """For [models, 1 + folds, ...]. Where a fold holds all that counts, the whole set's ratio stands in."""
    quotient = sums / counts
    return torch.where(counts > 0, quotient, quotient[:, :1]).where(counts[:, :1] > 0, 0)
