"""Weighted means of a few models' outputs."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedworth import progress
from fedworth.run.states import State
from fedworth.scoring.blocks import Block, batch_blocks
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics import Metric
from fedworth.scoring.metrics.classification import LogLoss
from fedworth.scoring.model import Model

KEPT_NUMBERS = 2**27
_MIXED_NUMBERS = 2**20  # at once, which keeps them in the cache


class Ensemble:
    """Classifiers' probabilities are mixed. Each model runs only once, if that fits in memory."""

    def __init__(self, model: Model, metric: Metric, states: Sequence[Callable[[], State]]) -> None:
        self._model, self._metric, self._task, self._states = model, metric, metric.task, states
        # The log-loss takes only the right class's probability, which spares a whole vocabulary.
        self._log_loss = metric if isinstance(metric, LogLoss) and self._task.layout.exclusive else None
        numbers = (
            self._task.starts[-1] if self._log_loss else sum(shape.numel() for shape in self._task.shapes)
        )
        fits = len(states) * numbers <= KEPT_NUMBERS
        self._kept = self._run(range(len(self._task.shapes))) if fits else None

    def blocks(self, weights: Tensor) -> Iterator[Block]:
        """The outputs of the ensembles with these `weights`, [ensembles, models]."""
        for number in range(len(self._task.shapes)):
            stack = self._kept[number] if self._kept else self._run([number])[0]
            flat = stack.flatten(1)
            broken = ~flat.sum(1).isfinite()
            flat = flat.nan_to_num(0, 0, 0) if broken.any() else flat
            size = max(1, _MIXED_NUMBERS // max(1, flat.shape[1]))
            for start in range(0, len(weights), size):
                part = weights[start : start + size].to(flat)
                mixed = (part @ flat).view(len(part), *stack.shape[1:])
                mixed[part[:, broken].any(1)] = torch.nan
                yield from self._as_blocks(slice(start, start + size), number, mixed)

    def _as_blocks(self, models: slice, number: int, mixed: Tensor) -> Iterator[Block]:
        task, layout = self._task, self._task.layout
        if self._log_loss:
            losses = mixed.clamp_min_(torch.finfo(mixed.dtype).tiny).log_().neg_()
            for targets in self._targets(number):
                first = targets.start - task.starts[number]
                yield Block(models, losses[..., first : first + len(targets.rows)], targets, is_reduced=True)
            return
        if layout.classifier and not (self._metric.needs_only_guesses and layout.exclusive):
            mixed = task.from_chances(mixed, 1)
        outputs = layout.from_items(mixed.transpose(1, 2), task.shapes[number])
        yield from batch_blocks(self._metric, models, number, outputs)

    def _targets(self, number: int) -> list[Targets]:
        task = self._task
        batch = task.test.batches[number]
        if task.by_row:
            return [task.of_rows(batch.rows)]
        return [
            targets.to(task.device) for _, targets in task.layout.chunks(batch, None, task.starts[number])
        ]

    def _run(self, numbers: Sequence[int]) -> list[Tensor]:
        """For each batch, what is mixed of each model's outputs, stacked."""
        stacks: dict[int, Tensor] = {}
        with progress.task(f"Running {len(self._states):,} models", len(self._states)) as advance:
            for place, state in enumerate(self._states):
                self._model.load(state())
                with self._model.fixed_randomness():
                    for number in numbers:
                        own = self._mixable(number)
                        if not place:
                            stacks[number] = own.new_empty(len(self._states), *own.shape)
                        stacks[number][place] = own
                advance(1)
        return list(stacks.values())

    def _mixable(self, number: int) -> Tensor:
        """[channels, rows, items in a row], as metrics are quickest, or [1, items] for the log-loss."""
        task = self._task
        outputs = task.layout.aligned(self._model(task.test.batches[number])).to(task.dtype)
        by_item = task.layout.by_item(outputs[None])
        if self._log_loss:
            losses = [
                self._log_loss.measure(part, t.labels[None])[0] for part, t in task.chunks(number, by_item)
            ]
            return torch.cat([outputs.new_empty(1, 0), *losses], dim=1).neg_().exp_()
        return (task.chances(by_item, 2) if task.layout.classifier else by_item)[0].transpose(0, 1)
