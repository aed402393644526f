"""Weighted means of a few models' outputs."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedworth import progress
from fedworth.run.states import State
from fedworth.scoring.model import Model
from fedworth.scoring.task import Task

KEPT_NUMBERS = 2**27
_MIXED_NUMBERS = 2**20  # at once, which keeps them in the cache


class Ensemble:
    """Classifiers' probabilities are mixed. Each model runs only once, if all their outputs fit in memory."""

    def __init__(self, model: Model, task: Task, states: Sequence[Callable[[], State]]) -> None:
        self._model, self._task, self._states = model, task, states
        fits = len(states) * sum(shape.numel() for shape in task.shapes) <= KEPT_NUMBERS
        self._kept = self._run(range(len(task.shapes))) if fits else None

    def outputs(self, weights: Tensor, for_guesses: bool) -> Iterator[tuple[slice, int, Tensor]]:
        """A slice of the `weights` [ensembles, models], a batch's number, and their outputs on it.

        With `for_guesses`, only the order of each item's classes has to be right.
        """
        task = self._task
        for number, shape in enumerate(task.shapes):
            stack = self._kept[number] if self._kept else self._run([number])[0]
            flat = stack.flatten(1)
            broken = ~flat.sum(1).isfinite()
            flat = flat.nan_to_num(0, 0, 0) if broken.any() else flat
            size = max(1, _MIXED_NUMBERS // max(1, flat.shape[1]))
            for start in range(0, len(weights), size):
                part = weights[start : start + size].to(flat)
                mixed = (part @ flat).view(len(part), *stack.shape[1:])
                mixed[part[:, broken].any(1)] = torch.nan
                if task.layout.classifier and not (for_guesses and task.layout.exclusive):
                    mixed = task.from_chances(mixed, 1)
                yield slice(start, start + size), number, task.layout.from_items(mixed.transpose(1, 2), shape)

    def _run(self, numbers: Sequence[int]) -> list[Tensor]:
        """[models, channels, rows, items in a row] for each batch. Metrics are quickest that way."""
        task, found = self._task, []
        with progress.task(f"Running {len(self._states):,} models", len(self._states)) as advance:
            for state in self._states:
                self._model.load(state())
                with self._model.fixed_randomness():
                    batches = (
                        task.layout.aligned(self._model(task.test.batches[n])).to(task.dtype) for n in numbers
                    )
                    found.append([task.layout.by_item(each[None])[0].transpose(0, 1) for each in batches])
                advance(1)
        stacks = map(torch.stack, zip(*found, strict=True))
        return [task.chances(stack, 1) if task.layout.classifier else stack for stack in stacks]
