"""All that a metric must know of the test set and of the kind of model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Batch
from fedworth.scoring.layout import OutputLayout, Targets
from fedworth.scoring.reading import IGNORED
from fedworth.scoring.test_set import TestSet


@dataclass(frozen=True)
class Task:
    test: TestSet
    layout: OutputLayout
    shapes: list[torch.Size]  # of each batch's outputs
    probabilities: bool  # whether a classifier gives those, and not logits
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def folds(self) -> Tensor:
        return self.test.folds.to(self.device)

    @cached_property
    def starts(self) -> list[int]:
        """The place of each batch's first item, and last the number of items."""
        starts = [0]
        for batch in self.test.batches:
            starts.append(starts[-1] + sum(len(t.rows) for _, t in self.layout.chunks(batch, None, 0)))
        if not starts[-1]:
            raise FedworthError(f"Every label of the test set is {IGNORED}, which leaves nothing to score.")
        return starts

    @cached_property
    def by_row(self) -> Targets | None:
        """All targets, if each row is one item."""
        if not self.layout.one_item or self.starts[-1] != self.test.rows:
            return None
        return self._joined(self._targets())

    def targets(self) -> Iterator[Targets]:
        return iter([self.by_row]) if self.by_row else self._targets()

    def all_targets(self) -> Targets:
        return self.by_row or self._joined(self._targets())

    def of_rows(self, rows: slice) -> Targets:
        assert self.by_row
        return Targets(self.by_row.labels[:, rows], self.by_row.rows[rows], rows.start)

    def chunks(self, number: int, outputs: Tensor) -> Iterator[tuple[Tensor, Targets]]:
        """The outputs [models, rows, channels, items in a row] of a batch, beside their targets."""
        batch: Batch = self.test.batches[number]
        if self.by_row:
            return iter([(outputs[..., 0].mT, self.of_rows(batch.rows))])
        return self.layout.chunks(batch, outputs, self.starts[number])

    def _targets(self) -> Iterator[Targets]:
        for batch, start in zip(self.test.batches, self.starts, strict=False):
            yield from (targets.to(self.device) for _, targets in self.layout.chunks(batch, None, start))

    @staticmethod
    def _joined(chunks: Iterator[Targets]) -> Targets:
        labels, rows, _ = zip(*chunks, strict=True)
        return Targets(torch.cat(labels, dim=1), torch.cat(rows), 0)

    def guesses(self, outputs: Tensor) -> Tensor:
        """The best class for outputs [models, channels, items], in the shape of the labels."""
        if self.layout.exclusive:
            return outputs.max(1, keepdim=True).indices
        return (outputs > (0.5 if self.probabilities else 0)).long()

    def chances(self, outputs: Tensor, axis: int) -> Tensor:
        """Each class's probability. A yes-or-no channel becomes two: all the noes, then all the yeses."""
        if self.layout.exclusive:
            return outputs if self.probabilities else outputs.softmax(axis)
        both = (1 - outputs, outputs) if self.probabilities else (outputs.neg().sigmoid_(), outputs.sigmoid())
        return torch.cat(both, axis)

    def from_chances(self, chances: Tensor, axis: int) -> Tensor:
        """Outputs of the model's own kind. It may overwrite `chances`."""
        if not self.probabilities:
            chances = chances.clamp_min_(torch.finfo(chances.dtype).tiny).log_()
        if self.layout.exclusive:
            return chances
        no, yes = chances.chunk(2, axis)
        return yes if self.probabilities else yes - no
