"""Scoring each model on a window of the shuffled test set."""

from collections.abc import Callable, Iterable
from functools import cached_property

import torch
from torch import Tensor

from fedworth.scoring.metrics import Metric
from fedworth.scoring.metrics.ranking import Auroc
from fedworth.scoring.sampling.controls import FinalControl, FittedControl
from fedworth.scoring.sampling.picked import RowRunner
from fedworth.scoring.survey import Survey
from fedworth.updates import ModelBatch

_MOST_REFERENCES, _REFERENCE_NUMBERS = 32, 2**25


class RowSampler:
    """The `count` `references` are run on all rows when first needed. Other models should lie among them."""

    def __init__(
        self,
        runner: RowRunner,
        metric: Metric,
        survey: Survey,
        on_all_rows: Callable[[ModelBatch], Tensor],
        references: Iterable[ModelBatch],
        count: int,
    ) -> None:
        self._runner, self._metric, self._survey, self._task = runner, metric, survey, survey.task
        self._on_all_rows, self._references, self.rows = on_all_rows, references, survey.task.test.rows
        few = (
            count <= _MOST_REFERENCES and count * self.rows * self._task.layout.channels <= _REFERENCE_NUMBERS
        )
        self._fits = few and self._task.by_row is not None and survey.outputs is not None
        self.jump = metric.jump()

    def is_sound(self) -> bool:
        # The AUROC is extrapolated only to first order, so its stand-in must be a close one.
        if not (self._metric.sums_rows or (isinstance(self._metric, Auroc) and self._fits)):
            return False
        self._runner.model.load(next(self._survey.models[1:].each(self._task.device)))
        return self._runner.rows_stand_alone()

    @cached_property
    def references(self) -> Tensor:
        """Their scores."""
        if self._fits:
            return self._fitted[0]
        return torch.cat([self._on_all_rows(models) for models in self._references])

    @torch.no_grad()
    def scores(self, models: ModelBatch, draws: Tensor, lengths: Tensor) -> Tensor:
        """Estimates of the scores on all rows. Each model's random number says where its window starts."""
        scores = self.references.new_empty(len(models), self.references.shape[1])
        for length in lengths.unique().tolist():
            alike = (lengths == length).nonzero().flatten()
            if length >= self.rows:
                scores[alike] = self._on_all_rows(models[alike])
            else:
                scores[alike] = self._signed(self._control.scores(models[alike], draws[alike], length))
        return scores

    @cached_property
    def _control(self) -> FinalControl | FittedControl:
        if self._fits:
            return self._fitted[1]
        return FinalControl(self._runner, self._metric, self._survey.models[1:])

    @cached_property
    @torch.no_grad()
    def _fitted(self) -> tuple[Tensor, FittedControl]:
        """One run of the references gives both their scores and the control."""
        rows = torch.arange(self.rows)
        outputs = torch.cat(
            [self._runner.by_row(each, rows.expand(len(each), -1)) for each in self._references]
        )
        final = torch.cat([ends[1].reshape(len(ends[1]), -1) for ends in self._survey.outputs or []]).T
        control = FittedControl(self._runner, self._metric, torch.cat([outputs, final[None]]))
        return self._signed(control.whole_scores(outputs)), control

    def _signed(self, scores: Tensor) -> Tensor:
        return scores.cpu() if self._metric.higher_is_better else -scores.cpu()
