"""Control variates: stand-ins for a model's outputs, which are known on every row.

A model's score is the stand-in's, plus what the model's own outputs change on a sample of rows, scaled up to
all rows. The nearer the stand-in, the fewer rows that takes.
"""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from fedworth.run.states import State
from fedworth.scoring.metrics import Metric
from fedworth.scoring.sampling.picked import Picked, RowRunner
from fedworth.updates import ModelBatch

_LEAST_FIT_ROWS, _OUTPUTS_PER_COEFFICIENT = 32, 8
_RIDGE = 1e-4  # the references can be nearly alike
_PREDICTED_NUMBERS = 2**20


class FinalControl:
    """The run's final model stands in. It serves any outputs, such as masks and tokens."""

    def __init__(self, runner: RowRunner, metric: Metric, final: ModelBatch) -> None:
        self._runner, self._metric, self._task, self._final_model = runner, metric, runner.task, final

    def scores(self, models: ModelBatch, rows: Tensor) -> Tensor:
        """Each model's, from its own of `rows`, [models, rows]."""
        factor, found = self._task.test.rows / rows.shape[1], []
        for weights, own in zip(models.each(self._task.device), rows, strict=True):
            picked = list(self._runner.picked(own))
            replaced = self._whole + self._sums(weights, picked, own) - self._sums(self._final, picked, own)
            scores = self._metric.extrapolated(self._whole, replaced, factor)
            found.append(scores.where(replaced.sum().isfinite(), torch.nan))
        return torch.cat(found)

    @cached_property
    def _final(self) -> State:
        return next(self._final_model.each(self._task.device))

    @cached_property
    def _whole(self) -> Tensor:
        rows = torch.arange(self._task.test.rows)
        return self._sums(self._final, self._runner.picked(rows), rows)

    def _sums(self, weights: State, picked: Iterable[Picked], rows: Tensor) -> Tensor:
        """The metric's state over those rows alone. It is NaN if an output is not finite."""
        state: Tensor = self._metric.new_state(1)
        self._runner.model.load(weights)
        for batch, places in picked:
            outputs = self._task.layout.by_item(self._runner.outputs(batch)[None])
            if not outputs.sum().isfinite():
                return state.fill_(torch.nan)
            owners = rows[places].to(self._task.device)
            for part, targets in self._task.layout.chunks(batch, outputs, 0):
                self._metric.update(state, part, targets._replace(rows=owners[targets.rows - batch.start]))
        return state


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

    def scores(self, models: ModelBatch, rows: Tensor) -> Tensor:
        """Each model's, from its own of `rows`, [models, rows]."""
        outputs = self._runner.by_row(models, torch.cat([self._fit_rows.expand(len(rows), -1), rows], dim=1))
        broken, size = _clear_broken(outputs), max(1, _PREDICTED_NUMBERS // self._features[0].numel())
        scores = map(self._estimated, outputs.split(size), rows.to(outputs.device).split(size))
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
        predicted = torch.tensordot(mix, self._features, dims=1).add_(logits.mean(2, keepdim=True))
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


def _clear_broken(outputs: Tensor) -> Tensor:
    """Zero the outputs of the models that have any that are not finite, and flag those: [models, 1]."""
    broken = ~outputs.sum((1, 2)).isfinite()
    outputs[broken] = 0
    return broken[:, None].cpu()
