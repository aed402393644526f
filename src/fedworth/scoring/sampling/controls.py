"""Control variates: stand-ins for a model's outputs, which are known on every row.

A model's score is the stand-in's, plus what the model's own outputs change on a sample of rows, scaled up to
all rows. The nearer the stand-in, the fewer rows that takes.
"""

import math
from itertools import islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedworth.scoring.metrics import Metric
from fedworth.scoring.metrics.base import add_to
from fedworth.scoring.sampling.picked import RowRunner
from fedworth.scoring.test_set import FOLDS
from fedworth.updates import ModelBatch

_LEAST_FIT_ROWS, _OUTPUTS_PER_COEFFICIENT = 32, 8
_RIDGE = 1e-4  # the references can be nearly alike
_CACHED_NUMBERS = {"cpu": 2**20, "cuda": 2**24}


class FinalControl:
    """The run's final model stands in. It serves any outputs, such as masks and tokens.

    Those may be too many to keep. So a window is made of blocks of rows, and their sums are kept.
    """

    def __init__(self, runner: RowRunner, metric: Metric, final: ModelBatch) -> None:
        self._runner, self._metric, self._task = runner, metric, runner.task
        self._blocks = self._task.test.shuffled.tensor_split(max(1, self._task.test.rows // FOLDS))
        self._whole, cells, sums = metric.new_state(1), [], []
        for state in runner.sums(metric, final, self._blocks):
            self._whole += state
            cells.append(state.flatten().nonzero().flatten())
            sums.append(state.flatten()[cells[-1]])
        self._cells, self._sums = (pad_sequence(each, batch_first=True) for each in (cells, sums))

    def scores(self, models: ModelBatch, draws: Tensor, length: int) -> Tensor:
        """Each model's, from `length` rows that start where its random number says."""
        count = math.ceil(length / FOLDS)
        windows, found = (draws[:, None] + torch.arange(count)) % len(self._blocks), []
        rows = [torch.cat([self._blocks[block] for block in window]) for window in windows.tolist()]
        states, numbers = self._runner.sums(self._metric, models, rows), count * self._cells.shape[1]
        for group in windows.split(_fitting(max(self._whole.numel(), numbers), self._task.device)):
            # The final model's state, with each model's outputs in its own blocks.
            replaced = torch.cat(list(islice(states, len(group)))).add_(self._whole)
            add_to(replaced.flatten(1), self._cells[group].flatten(1), -self._sums[group].flatten(1))
            scores = self._metric.extrapolated(self._whole, replaced, len(self._blocks) / count)
            found.append(scores.where(replaced.flatten(1).sum(1, keepdim=True).isfinite(), torch.nan))
        return torch.cat(found)


class FittedControl:
    """A linear mix of some reference models' logits stands in, fitted to each model on a few more rows."""

    def __init__(self, runner: RowRunner, metric: Metric, references: Tensor) -> None:
        """`references` are outputs [models, channels, rows]."""
        self._runner, self._metric, self._task = runner, metric, runner.task
        logits = self._logits(references[references.isfinite().flatten(1).all(1)])
        count, channels, _ = logits.shape
        free = max(1, channels - self._task.layout.exclusive)
        fitted = max(_LEAST_FIT_ROWS, _OUTPUTS_PER_COEFFICIENT * (count + channels) // free)
        self._fit_rows = self._task.test.shuffled[:fitted]
        # Centred, so that each channel's own offset needs no coefficient.
        self._features = logits - logits[..., self._fit_rows].mean(2, keepdim=True)
        design = self._features[..., self._fit_rows].flatten(1).double()
        gram = design @ design.T
        gram.diagonal().mul_(1 + _RIDGE).add_(torch.finfo(gram.dtype).tiny)
        self._solver = torch.linalg.solve(gram, design).T

    def scores(self, models: ModelBatch, draws: Tensor, length: int) -> Tensor:
        """Each model's, from `length` rows that start where its random number says."""
        rows = self._task.test.shuffled[(draws[:, None] + torch.arange(length)) % self._task.test.rows]
        outputs = self._runner.by_row(models, torch.cat([self._fit_rows.expand(len(rows), -1), rows], dim=1))
        broken, size = _clear_broken(outputs), _fitting(self._features[0].numel(), outputs.device)
        scores = map(self._estimated, outputs.split(size), rows.to(outputs.device).split(size), strict=True)
        return torch.cat(list(scores)).cpu().masked_fill_(broken, torch.nan)

    def whole_scores(self, outputs: Tensor) -> Tensor:
        """From outputs on all rows, which it overwrites."""
        broken = _clear_broken(outputs)
        return self._metric.compute(self._state(outputs)).cpu().masked_fill_(broken, torch.nan)

    def _estimated(self, outputs: Tensor, rows: Tensor) -> Tensor:
        fitted, sampled = outputs.split([len(self._fit_rows), rows.shape[1]], dim=2)
        predicted = self._predicted(fitted)
        replaced = predicted.scatter(2, rows[:, None].expand_as(sampled), sampled)
        factor = self._task.test.rows / rows.shape[1]
        return self._metric.extrapolated(self._state(predicted), self._state(replaced), factor)

    def _predicted(self, fitted: Tensor) -> Tensor:
        logits = self._logits(fitted)
        mix = (logits.flatten(1).double() @ self._solver).to(logits)
        predicted: Tensor = (mix @ self._features.flatten(1)).unflatten(1, self._features.shape[1:])
        predicted.add_(logits.mean(2, keepdim=True))
        if not self._task.probabilities:
            return predicted
        return predicted.softmax(1) if self._task.layout.exclusive else predicted.sigmoid_()

    def _logits(self, outputs: Tensor) -> Tensor:
        exclusive = self._task.layout.exclusive
        if self._task.probabilities:
            least = torch.finfo(outputs.dtype).eps
            outputs = outputs.clamp_min(least).log() if exclusive else outputs.logit(least)
        return outputs - outputs.mean(1, keepdim=True) if exclusive else outputs

    def _state(self, outputs: Tensor) -> Tensor:
        assert self._task.by_row
        state: Tensor = self._metric.new_state(len(outputs))
        self._metric.update(state, outputs, self._task.by_row)
        return state


def _fitting(numbers: int, device: torch.device) -> int:
    """How many models to work on at once, if each has that many numbers."""
    return max(1, _CACHED_NUMBERS[device.type] // numbers)


def _clear_broken(outputs: Tensor) -> Tensor:
    """Zero the outputs of the models that have any that are not finite, and flag those: [models, 1]."""
    broken = ~outputs.sum((1, 2)).isfinite()
    outputs[broken] = 0
    return broken[:, None].cpu()
