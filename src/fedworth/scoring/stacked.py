"""Scoring small models many at a time, since one alone leaves a GPU idle."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedworth.run.states import State
from fedworth.scoring.base import STACKED_NUMBERS, OutputScorer
from fedworth.scoring.blocks import Block
from fedworth.scoring.inputs import Batch, Inputs
from fedworth.scoring.metrics import Metric, MetricSpec
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.stack import Stack
from fedworth.scoring.sampling.picked import RowRunner
from fedworth.scoring.survey import Survey
from fedworth.scoring.task import Task
from fedworth.updates import ModelBatch

_MOST_PARAMETERS = 2**22  # that differ between models


def stacked_scorer(network: Network, survey: Survey, metric: MetricSpec) -> StackedScorer | None:
    """The stacked scorer, on a GPU. A CPU is kept busy by one model."""
    if network.device.type != "cuda" or survey.models.matrix.parameters > _MOST_PARAMETERS:
        return None
    stack = Stack.checked(network, survey.models, survey.task.test.batches[0])
    return StackedScorer(network, survey, metric, stack) if stack else None


class StackedScorer(OutputScorer):
    def __init__(self, network: Network, survey: Survey, metric: MetricSpec, stack: Stack) -> None:
        super().__init__(network, survey, metric)
        self._stack, self._at_once = stack, min(stack.at_once(batch.inputs) for batch in self.test.batches)

    def blocks(self, models: ModelBatch) -> Iterator[Block]:
        if min(self._at_once, len(models)) < 2:
            yield from super().blocks(models)
            return
        for group, weights in _groups(models, self._at_once, self.task.device):
            outputs = (_aligned(self._stack(weights, batch.inputs), self.task) for batch in self.test.batches)
            yield from self._blocks_of(group, outputs)

    def runner(self) -> RowRunner:
        stacked = StackedRunner(self, self._stack)
        return stacked if self._at_once > 1 and stacked.has_one_pool else super().runner()


class StackedRunner(RowRunner):
    """Each model of a stack gets its own rows, gathered from one tensor."""

    def __init__(self, scorer: OutputScorer, stack: Stack) -> None:
        super().__init__(scorer.model, scorer.task)
        self._stack = stack

    @property
    def has_one_pool(self) -> bool:
        return len(self._pools) == 1

    def by_row(self, models: ModelBatch, rows: Tensor) -> Tensor:
        found = []
        for group, weights in _groups(models, self._at_once(rows.shape[1]), self.task.device):
            parts = [outputs.reshape(*own.shape, -1) for own, outputs in self._run(weights, rows[group])]
            found.append(torch.cat(parts, dim=1).mT)
        return torch.cat(found).contiguous()

    def sums(self, metric: Metric, models: ModelBatch, rows: Sequence[Tensor]) -> Iterator[Tensor]:
        models = models if len(models) == len(rows) else models[torch.zeros(len(rows), dtype=torch.int64)]
        lengths = torch.tensor(list(map(len, rows)))
        at_once = min(self._at_once(int(lengths.max())), STACKED_NUMBERS // 8 // metric.new_state(1).numel())
        for group, weights in _groups(models, at_once, self.task.device):
            states = metric.new_state(len(lengths[group]))
            for length in lengths[group].unique():
                alike = (lengths[group] == length).nonzero().flatten()
                chosen = torch.stack([rows[group.start + model] for model in alike.tolist()])
                parts = self._run({key: stack[alike] for key, stack in weights.items()}, chosen)
                states[alike] = sum(self._side_by_side(metric, *part) for part in parts)
            yield from states.split(1)

    def _side_by_side(self, metric: Metric, rows: Tensor, outputs: Tensor) -> Tensor:
        """A metric takes all models on the same rows. So these pass for one, with a set of groups each."""
        count, layout, wide = len(rows), self.task.layout, copy.copy(metric)
        shifts = (metric.groups.max() + 1) * torch.arange(count, device=rows.device)
        wide.groups = (metric.groups[rows] + shifts[:, None]).flatten()
        wide.state_shape = (*metric.state_shape[:-1], count * metric.state_shape[-1])
        state, broken = wide.new_state(1), ~outputs.flatten(1).sum(1).isfinite()
        outputs[broken] = 0
        labelled = Batch(Inputs(), self._labels[rows.flatten()])
        for part, targets in layout.chunks(labelled, layout.by_item(outputs.flatten(0, 1)[None]), 0):
            wide.update(state, part, targets)
        states: Tensor = state[0].unflatten(-1, (count, -1)).movedim(-2, 0)
        states[broken] = torch.nan
        return states

    def _run(self, weights: State, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Parts of `rows`, [models, rows], each with its outputs."""
        inputs = self._pools[0].rows.inputs
        for part in rows.to(self.task.device).split(max(1, self._at_once(len(rows))), dim=1):
            own = inputs.holding([tensor[part.to(tensor.device)] for tensor in inputs])
            yield part, _aligned(self._stack.on_own_rows(weights, own), self.task)

    def _at_once(self, rows: int) -> int:
        """How many models fit with that many rows each, or the other way round."""
        return self._stack.at_once(self._pools[0].rows.first(1).inputs) // rows

    @cached_property
    def _labels(self) -> Tensor:
        return self._pools[0].rows.labels.to(self.task.device)


def _groups(models: ModelBatch, most: int, device: torch.device) -> Iterator[tuple[slice, State]]:
    size = max(1, min(most, STACKED_NUMBERS // max(1, models.matrix.parameters)))
    for start in range(0, len(models), size):
        group = slice(start, start + size)
        yield group, models[group].stacked(device=device)


def _aligned(outputs: Tensor, task: Task) -> Tensor:
    """`layout.aligned`, for each model."""
    aligned = task.layout.aligned(outputs.flatten(0, 1)).to(task.dtype)
    return aligned.reshape(*outputs.shape[:2], *aligned.shape[1:])
