"""One batch of a test set."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """A model's arguments."""

    positional: tuple[Tensor, ...] = ()
    named: Mapping[str, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self.positional, *self.named.values()])

    def holding(self, tensors: list[Tensor]) -> Inputs:
        """The same arguments, with other tensors."""
        count = len(self.positional)
        return Inputs(tuple(tensors[:count]), dict(zip(self.named, tensors[count:], strict=True)))

    def map(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        return self.holding([function(tensor) for tensor in self])


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    labels: Tensor
    start: int = 0  # the place of its first row in the test set
    picks: Tensor | None = None  # the place of each row, if they were picked and do not follow each other

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self))

    @property
    def divisible(self) -> bool:
        """Whether every input has a row for each label. Graphs and time-first sequences do not."""
        return all(tensor.shape[:1] == (len(self),) for tensor in self.inputs)

    @property
    def form(self) -> object:
        """Batches of the same form can be joined."""
        shapes = tuple(tensor.shape[1:] for tensor in (*self.inputs, self.labels))
        return (shapes, tuple(self.inputs.named)) if self.divisible else self.start

    def select(self, rows: Tensor) -> Batch:
        picks = self.start + rows if self.picks is None else self.picks[rows]
        return Batch(self.inputs.map(lambda tensor: tensor[rows]), self.labels[rows], picks=picks)

    def part(self, start: int, stop: int) -> Batch:
        inputs = self.inputs.map(lambda tensor: tensor[start:stop])
        picks = None if self.picks is None else self.picks[start:stop]
        return Batch(inputs, self.labels[start:stop], self.start + start, picks)

    def first(self, rows: int) -> Batch:
        return self.part(0, rows) if self.divisible else self

    def split(self, rows: int) -> list[Batch]:
        if not self.divisible:
            return [self]
        return [self.part(start, start + rows) for start in range(0, len(self), rows)]

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """The same batch, with `function` applied to each input."""
        return replace(self, inputs=self.inputs.map(function))


def joined(batches: list[Batch]) -> Batch:
    first, *others = batches
    if not others:
        return first
    columns = [torch.cat(column) for column in zip(*(batch.inputs for batch in batches), strict=True)]
    labels, picks = torch.cat([b.labels for b in batches]), [b.picks for b in batches if b.picks is not None]
    return Batch(first.inputs.holding(columns), labels, first.start, torch.cat(picks) if picks else None)
