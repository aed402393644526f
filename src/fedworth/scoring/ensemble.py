"""Weighted means of a few models' outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth import progress
from fedworth.run.states import State
from fedworth.scoring.blocks import Block, batch_blocks
from fedworth.scoring.contests import class_contests, winners, yes_or_no_contests
from fedworth.scoring.layout import Targets
from fedworth.scoring.means import Means
from fedworth.scoring.metrics import Metric
from fedworth.scoring.metrics.classification import Accuracy, LogLoss
from fedworth.scoring.model import Model
from fedworth.scoring.spill import Spill
from fedworth.updates.matrix import uninitialised

KEPT_NUMBERS = 2**27  # in memory
_COMPARED_NUMBERS = 2**22
_MANY_CLASSES = 32  # enough to fill the vector registers

AsBlocks = Callable[[slice, Tensor], Iterable[Block]]  # of some ensembles, from their means
States = Sequence[Callable[[], State]]
# For the numbers of some batches: some models, a batch's number, and their outputs [models, rows, ...].
Runner = Callable[[States, list[int]], Iterable[tuple[slice, int, Tensor]]]


class _Part(NamedTuple):
    """Some items of a batch."""

    stack: Callable[[], Tensor]  # [models, ...]
    broken: Tensor  # the models whose outputs were not finite, and are zeros in the stack
    as_blocks: AsBlocks


class Ensemble:
    """Classifiers' probabilities are mixed. Each model runs only once, if memory and disk can keep that."""

    def __init__(self, model: Model, metric: Metric, states: States, runner: Runner | None = None) -> None:
        """`runner` is a quicker way than loading each of `states` into `model`."""
        self._model, self._metric, self._task, self._states = model, metric, metric.task, states
        self._runner = runner or self._one_by_one
        task = self._task
        # The log-loss takes only the right class's probability, which spares a whole vocabulary.
        self._log_loss = metric if isinstance(metric, LogLoss) and task.layout.exclusive else None
        self._sizes = [
            len(states) * (stop - start if self._log_loss else shape.numel())
            for start, stop, shape in zip(task.starts, task.starts[1:], task.shapes, strict=False)
        ]
        self._fits = sum(self._sizes) <= KEPT_NUMBERS
        # The metric's sums over the items on which every ensemble guesses the same.
        self._settled = metric.new_state(1) if metric.needs_only_guesses else None
        self._kept: dict[int, list[_Part]] = {}
        spill = Spill(math.inf if self._fits else KEPT_NUMBERS // 2)
        for number, parts in self._run(range(len(task.shapes)), self._settled):
            with suppress(OSError):
                self._kept[number] = [part._replace(stack=spill.keep(part.stack())) for part in parts]

    def blocks(self, weights: Tensor) -> Iterator[Block]:
        """The outputs of the ensembles with these `weights`, [ensembles, models]: none below 0, in sum 1."""
        means = Means(weights.to(self._task.device, self._task.dtype))
        if self._settled is not None:
            yield Block(slice(None), self._settled, None)
        for parts in self._kept.values():
            yield from _mixed(parts, means)
        for _, parts in self._run([n for n in range(len(self._sizes)) if n not in self._kept], None):
            yield from _mixed(parts, means)

    def _run(self, numbers: Iterable[int], settled: Tensor | None) -> Iterator[tuple[int, list[_Part]]]:
        """Each model is loaded once for as many batches as fit in memory."""
        for span in _spans(numbers, self._sizes, KEPT_NUMBERS if self._fits else KEPT_NUMBERS // 2):
            stacks = self._stacks(span)
            for number in span:
                yield number, self._parts(number, stacks.pop(number), settled)

    def _stacks(self, numbers: list[int]) -> dict[int, Tensor]:
        """For each batch, what is mixed of each model's outputs, stacked."""
        stacks: dict[int, Tensor] = {}
        count = len(self._states)
        with progress.task(f"Running {count:,} models", count * len(numbers)) as advance:
            for models, number, outputs in self._runner(self._states, numbers):
                own = self._mixable(number, self._task.layout.by_item(outputs))
                if number not in stacks:
                    stacks[number] = self._new_stack(own)
                stacks[number][models] = own
                advance(len(own))
                del outputs, own  # before the next batch is run
        return stacks

    def _one_by_one(self, states: States, numbers: list[int]) -> Iterator[tuple[slice, int, Tensor]]:
        task, model = self._task, self._model
        for place, state in enumerate(states):
            model.load(state())
            with model.fixed_randomness():
                for number in numbers:
                    # A random model's draws must not depend on which batches run together.
                    with nullcontext() if self._fits else model.fixed_randomness():
                        outputs = task.layout.aligned(model(task.test.batches[number])).to(task.dtype)
                    yield slice(place, place + 1), number, outputs[None]

    def _mixable(self, number: int, by_item: Tensor) -> Tensor:
        """[models, channels, rows, items in a row], or [models, 1, items] for the log-loss."""
        task, count = self._task, len(by_item)
        if self._log_loss:
            losses = [
                self._log_loss.measure(values, targets.labels.expand(count, 1, -1))
                for values, targets in task.chunks(number, by_item)
            ]
            return torch.cat([by_item.new_empty(count, 1, 0), *losses], dim=2).neg_().exp_()
        if not task.layout.classifier:
            return by_item.transpose(1, 2)
        if _has_classes_innermost(by_item, 2):
            return task.chances(by_item.mT, 3).movedim(3, 1)
        return task.chances(by_item.transpose(1, 2), 1)

    def _new_stack(self, like: Tensor) -> Tensor:
        """Metrics are quickest with the items innermost. But a vocabulary is cut down before it is turned."""
        new = partial(uninitialised, len(self._states), dtype=like.dtype, device=like.device)
        if self._metric.needs_only_guesses and _has_classes_innermost(like, 1):
            return new(*like.shape[2:], like.shape[1]).movedim(-1, 1)
        return new(*like.shape[1:])

    def _parts(self, number: int, stack: Tensor, settled: Tensor | None) -> list[_Part]:
        broken = (~stack.sum(tuple(range(1, stack.ndim))).isfinite()).nonzero().flatten()
        stack[broken] = 0
        if self._metric.needs_only_guesses:
            found: Iterable[tuple[Tensor, AsBlocks]] = self._contested(number, stack, settled)
        else:
            found = [(stack, partial(self._losses if self._log_loss else self._outputs, number))]
        return [_Part(partial(Tensor.contiguous, own), broken, as_blocks) for own, as_blocks in found]

    def _contested(
        self, number: int, stack: Tensor, settled: Tensor | None
    ) -> Iterator[tuple[Tensor, AsBlocks]]:
        """The items on which ensembles can differ. The others are added to `settled`."""
        metric, size = self._metric, max(1, _COMPARED_NUMBERS // stack.shape[:2].numel())
        for chances, (labels, rows, start) in self._task.chunks(number, stack.transpose(1, 2)):
            for at in range(0, len(rows), size):
                some = slice(at, at + size)
                targets = Targets(labels[:, some], rows[some], start + at)
                agreed, contests = (
                    class_contests(chances[..., some], targets, isinstance(metric, Accuracy))
                    if self._task.layout.exclusive
                    else yes_or_no_contests(chances[..., some], targets)
                )
                if settled is not None:
                    metric.update_reduced(settled, *agreed)
                for contest in contests:
                    yield contest.chances, partial(self._guesses, contest.classes, contest.targets)

    def _guesses(
        self, classes: Tensor | None, targets: Targets, models: slice, mixed: Tensor
    ) -> Iterator[Block]:
        if classes is None:
            no, yes = mixed.chunk(2, dim=1)
            guesses = yes.gt_(0.5 if self._task.probabilities else no)
        else:
            guesses = winners(mixed, classes)
        yield Block(models, guesses, targets, is_reduced=True)

    def _losses(self, number: int, models: slice, mixed: Tensor) -> Iterator[Block]:
        losses = mixed.clamp_min_(torch.finfo(mixed.dtype).tiny).log_().neg_()
        for targets in self._targets(number):
            first = targets.start - self._task.starts[number]
            yield Block(models, losses[..., first : first + len(targets.rows)], targets, is_reduced=True)

    def _outputs(self, number: int, models: slice, mixed: Tensor) -> Iterator[Block]:
        task = self._task
        mixed = task.from_chances(mixed, 1) if task.layout.classifier else mixed
        outputs = task.layout.from_items(mixed.transpose(1, 2), task.shapes[number])
        return batch_blocks(self._metric, models, number, outputs)

    def _targets(self, number: int) -> list[Targets]:
        task = self._task
        batch = task.test.batches[number]
        if task.by_row:
            return [task.of_rows(batch.rows)]
        return [
            targets.to(task.device) for _, targets in task.layout.chunks(batch, None, task.starts[number])
        ]


def _mixed(parts: list[_Part], means: Means) -> Iterator[Block]:
    for part in parts:
        for some, mixed in means.of(part.stack()):
            for block in part.as_blocks(some, mixed):
                if len(part.broken):
                    block.outputs[means.weights[some, part.broken].any(1)] = torch.nan
                yield block


def _has_classes_innermost(outputs: Tensor, axis: int) -> bool:
    return outputs.stride(axis) == 1 and outputs.shape[axis] >= _MANY_CLASSES


def _spans(numbers: Iterable[int], sizes: list[int], room: int) -> Iterator[list[int]]:
    """Runs of `numbers` whose `sizes` fit in `room`, or that are one alone."""
    span, taken = list[int](), 0
    for number in numbers:
        if span and taken + sizes[number] > room:
            yield span
            span, taken = [], 0
        span.append(number)
        taken += sizes[number]
    if span:
        yield span
