"""What every evaluator does, and the one that works for any module."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fedworth import progress
from fedworth.results import Provenance
from fedworth.scoring.metrics import Metric
from fedworth.scoring.network import Network
from fedworth.scoring.test_set import TestSet
from fedworth.updates import ModelBatch

STACKED_NUMBERS = 2**27  # of the models held at once
_OBSERVED_NUMBERS = 2**25


class Outputs(NamedTuple):
    models: slice
    rows: slice
    values: Tensor  # [models, outputs, rows]
    are_guesses: bool = False  # in place of the outputs, the best class; NaN if one was not finite


class Scorer(ABC):
    """Scores many models on one test set. Evaluators differ only in how they get the outputs."""

    name: str
    sites: tuple[str, ...] = ()
    batch, shares_work = 4096, False

    def __init__(self, network: Network, test: TestSet, metric: Metric, ends: Tensor) -> None:
        """`ends` are the outputs of the initial and final models."""
        self.network, self.test, self.metric, self._ends = network, test, metric, ends
        self.folds, self.classes = metric.fold_count, metric.classes
        self.provenance = Provenance(
            metric=metric.name,
            higher_is_better=metric.higher_is_better,
            test_rows=test.rows,
            evaluator=self.name,
            device=str(network.device),
        )

    @abstractmethod
    def cost(self) -> float:
        """About how many arithmetic operations one model takes."""

    def general(self) -> "Scorer":
        return GeneralScorer(self.network, self.test, self.metric, self._ends)

    def ingredients(self) -> Iterator[object]:
        """All that a score depends on besides the model's mixed tensors. The outputs stand for the code."""
        module, recorded = self.network.module, set(map(id, self.network.tensors.values()))
        yield from (self.provenance, self._ends, self.test.labels, self.test.folds, module)
        yield from (
            tensor for tensor in [*module.parameters(), *module.buffers()] if id(tensor) not in recorded
        )
        yield from (tensor for batch in self.test.batches for tensor in batch)

    @abstractmethod
    def outputs(self, models: ModelBatch) -> Iterator[Outputs]:
        """Every model's outputs on every row, in blocks of any size and order."""

    @abstractmethod
    def numbers_per_model(self, models: ModelBatch) -> int:
        """The memory that `outputs` takes for each model."""

    @torch.no_grad()
    def scores(self, models: ModelBatch) -> Tensor:
        """[models, 1 + folds + classes] on the CPU; higher is better. Non-finite outputs score NaN."""
        at_once = min(
            STACKED_NUMBERS // max(1, self.numbers_per_model(models)),
            _OBSERVED_NUMBERS
            // (self.test.rows * self.metric.kept + 4 * self.metric.fold_count * self._ends.shape[1]),
        )
        groups = -(-len(models) // max(1, at_once))
        size = -(-len(models) // groups)
        return torch.cat(
            [self._scores(models[start : start + size]) for start in range(0, len(models), size)]
        )

    def _scores(self, models: ModelBatch) -> Tensor:
        observed = torch.empty(
            self.test.rows,
            self.metric.kept,
            len(models),
            dtype=self.network.dtype,
            device=self.network.device,
        )
        sums = observed.new_zeros(len(models))
        with progress.task(f"Testing {len(models):,} models", len(models) * self.test.rows) as advance:
            for block in self.outputs(models):
                sums[block.models] += block.values.sum((1, 2))
                observe = self.metric.observe_guesses if block.are_guesses else self.metric.observe
                observed[block.rows, :, block.models] = observe(block.values, block.rows).permute(2, 1, 0)
                advance(len(block.values) * block.values.shape[2])
        broken = ~sums.isfinite()
        observed[:, :, broken] = 0
        scores = self.metric.scores(observed).T.cpu() * (1 if self.metric.higher_is_better else -1)
        return scores.masked_fill(broken[:, None].cpu(), torch.nan)


class GeneralScorer(Scorer):
    """Loads each model into the user's module and runs it."""

    name = "general"

    def cost(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        sample = self.test.batches[0].first(4)
        with self.network.fixed_randomness(), FlopCounterMode(display=False) as counter:
            self.network(sample)
        return float(counter.get_total_flops()) / sample.rows * self.test.rows

    def numbers_per_model(self, models: ModelBatch) -> int:
        return models.matrix.parameters

    def outputs(self, models: ModelBatch) -> Iterator[Outputs]:
        for index, values in enumerate(plain_outputs(self.network, self.test, models)):
            yield Outputs(slice(index, index + 1), slice(0, self.test.rows), values[None])


def plain_outputs(network: Network, test: TestSet, models: ModelBatch) -> Iterator[Tensor]:
    """Each model's [outputs, rows]."""
    stacked = models.stacked()
    for index in range(len(models)):
        network.load({key: stack[index] for key, stack in stacked.items()})
        with network.fixed_randomness():
            outputs = torch.cat([network(batch).T for batch in test.batches], dim=1)
        yield outputs
