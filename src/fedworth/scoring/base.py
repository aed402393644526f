"""Scoring models by a metric of their outputs on a test set."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from fedworth import progress
from fedworth.errors import FedworthError
from fedworth.results import Provenance
from fedworth.run.states import State
from fedworth.scoring.blocks import Block, batch_blocks
from fedworth.scoring.constants import constant_outputs
from fedworth.scoring.ensemble import Ensemble, Runner
from fedworth.scoring.metrics import MetricSpec
from fedworth.scoring.model import Model
from fedworth.scoring.sampling.picked import RowRunner
from fedworth.scoring.sampling.sampler import RowSampler
from fedworth.scoring.survey import Survey
from fedworth.updates import ModelBatch

STACKED_NUMBERS = 2**27  # of the models held at once
_STATE_NUMBERS = 2**25
_MOST_CONSTANT_MASKS = 16  # with more classes, filling every image with one of them scores next to nothing


class OutputScorer:
    """Loads each model in turn and runs it. Quicker scorers replace `blocks`."""

    sites: tuple[str, ...] = ()
    batch, shares_work = 4096, False

    def __init__(self, model: Model, survey: Survey, metric: MetricSpec) -> None:
        self.model, self.survey, self.spec, self.task = model, survey, metric, survey.task
        self.test, self.metric = self.task.test, metric.build(self.task)
        self.folds, self.classes = self.metric.fold_count, self.metric.classes
        self.site_rows: dict[str, float] = {}
        layout = self.task.layout
        self.provenance = Provenance(
            metric=metric.name,
            metric_built_in=metric.built_in,
            higher_is_better=metric.higher_is_better,
            test_rows=self.test.rows,
            evaluator=self.name,
            device=str(model.device),
            notes=() if layout.one_item or self.metric.whole_rows else (layout.description(),),
        )

    @property
    def name(self) -> str:
        return self.model.name

    @cached_property
    def ends(self) -> Tensor:
        """The scores of the initial and the final model."""
        if self.survey.outputs is None:
            return self.scores(self.survey.models)
        kept = [outputs.clone() for outputs in self.survey.outputs]
        return self._in_groups(
            2, 2, lambda group: self._blocks_of(slice(None), (each[group] for each in kept))
        )

    def cost(self) -> float:
        return self.model.cost(self.test.batches[0].first(2)) * self.test.rows

    def ingredients(self) -> Iterator[object]:
        """The outputs of the initial and final models stand for the code."""
        yield from (self.provenance, self.survey.digest(), self.test.folds, *self.model.ingredients())
        yield from (tensor for batch in self.test.batches for tensor in (*batch.inputs, batch.labels))

    def numbers_per_model(self, models: ModelBatch) -> int:
        """The memory that `blocks` takes for each model. `each` bounds that of the weights by itself."""
        return 0

    def scores(self, models: ModelBatch) -> Tensor:
        """[models, 1 + folds + classes] on the CPU; higher is better. Non-finite outputs score NaN."""
        at_once = STACKED_NUMBERS // max(1, self.numbers_per_model(models))
        return self._in_groups(len(models), at_once, lambda group: self.blocks(models[group]))

    def blocks(self, models: ModelBatch) -> Iterator[Block]:
        """Every model's outputs on every item, in blocks of any size and order."""
        for index, state in enumerate(models.each(self.task.device)):
            self.model.load(state)
            with self.model.fixed_randomness():
                outputs = (self._outputs(number)[None] for number in range(len(self.test.batches)))
                yield from self._blocks_of(slice(index, index + 1), outputs)

    def chance(self) -> Tensor | None:
        """The scores of the best constant prediction, unless the metric is undefined for constants."""
        layout, shapes, found = self.task.layout, self.task.shapes, []
        if not self.survey.understood:
            return None
        of_masks = self.spec.kind == "masks" and layout.channels <= _MOST_CONSTANT_MASKS
        extremes = of_masks or (layout.multi_label and self.spec.built_in and self.spec.per_channel)
        for constant in constant_outputs(self.task, extremes):

            def blocks(_: slice, constant: Tensor = constant) -> Iterator[Block]:
                filled = (
                    constant[:, None].repeat(1, s[0], 1, s[1:].numel() // layout.channels) for s in shapes
                )
                return self._blocks_of(slice(None), map(layout.from_items, filled, shapes, strict=True))

            with suppress(FedworthError):
                found.append(self._in_groups(1, 1, blocks)[0])
        return max(
            (scores for scores in found if scores.isfinite().all()), key=lambda s: float(s[0]), default=None
        )

    def ensemble(self, models: Sequence[Callable[[], State]]) -> Callable[[Tensor], Tensor]:
        """A function from weights [ensembles, models] to the scores of those means of the models' outputs."""
        ensemble = Ensemble(self.model, self.metric, models, self.side_by_side(len(models)))
        return lambda weights: self._in_groups(
            len(weights), len(weights), lambda part: ensemble.blocks(weights[part])
        )

    def side_by_side(self, count: int) -> Runner | None:
        """A quicker way to run that many of an ensemble's models than one by one."""
        return None

    def sampler(self, references: Iterable[ModelBatch], count: int) -> RowSampler | None:
        """Estimates scores from a few rows, where that is sound. It runs `count` references in full."""
        if not self.spec.built_in:
            return None
        sampler = RowSampler(self.runner(), self.metric, self.survey, self.scores, references, count)
        return sampler if sampler.is_sound() else None

    def runner(self) -> RowRunner:
        return RowRunner(self.model, self.task)

    def _outputs(self, number: int) -> Tensor:
        return self.task.layout.aligned(self.model(self.test.batches[number])).to(self.task.dtype)

    def _blocks_of(self, models: slice, outputs: Iterable[Tensor]) -> Iterator[Block]:
        """`outputs` are [models, rows, ...] for each batch."""
        if self.task.by_row and not self.metric.whole_rows and self.survey.outputs is not None:
            # They are few, and one large block is quicker than many small ones.
            joined = torch.cat([each.reshape(*each.shape[:2], -1).mT for each in outputs], dim=2)
            yield Block(models, joined, self.task.by_row)
            return
        # Without a name for them, one batch's outputs are freed before the next is run.
        batches = iter(outputs)
        for number in range(len(self.test.batches)):
            yield from batch_blocks(self.metric, models, number, next(batches))

    def _in_groups(self, count: int, at_once: int, blocks: Callable[[slice], Iterator[Block]]) -> Tensor:
        """Score `count` models in groups of equal size, few enough that their states fit."""
        at_once = min(at_once, _STATE_NUMBERS // (math.prod(self.metric.state_shape) * self.metric.copies))
        size = math.ceil(count / math.ceil(count / max(1, at_once)))
        groups = [slice(start, min(count, start + size)) for start in range(0, count, size)]
        return torch.cat([self._scores(group.stop - group.start, blocks(group)) for group in groups])

    @torch.no_grad()
    def _scores(self, count: int, blocks: Iterator[Block]) -> Tensor:
        metric, state = self.metric, self.metric.new_state(count)
        broken = torch.zeros(count, dtype=torch.bool, device=self.task.device)
        total = count * (self.test.rows if metric.whole_rows else self.task.starts[-1])
        with progress.task(f"Testing {count:,} models", total) as advance:
            for models, outputs, targets, is_reduced in blocks:
                if targets is None:
                    state[models] += outputs
                    continue
                bad = ~outputs.sum(tuple(range(1, outputs.ndim))).isfinite()
                if bad.any():
                    broken[models] |= bad
                    outputs[bad] = 0
                (metric.update_reduced if is_reduced else metric.update)(state[models], outputs, targets)
                advance(len(outputs) * len(targets.rows))
                del outputs  # before the next batch is run
        scores = torch.full((count, 1 + self.folds + len(self.classes)), torch.nan, dtype=torch.float64)
        if len(intact := (~broken).nonzero().flatten().tolist()) == count:
            scores[:] = metric.compute(state).cpu()
        elif intact:
            scores[intact] = metric.compute(
                state[intact] if torch.is_tensor(state) else [state[i] for i in intact]
            ).cpu()
        return scores if self.spec.higher_is_better else -scores
