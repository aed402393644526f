"""What scoring needs of a user's model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.run.arithmetic import seeded
from fedworth.scoring.inputs import Batch
from fedworth.scoring.test_set import TestSet

_OUTPUT_NUMBERS = 2**22  # of a batch, unless one row has more


class Model(ABC):
    """Takes weights under the run's keys, and turns batches into outputs."""

    name: str  # of the scorer that runs it one set of weights at a time
    dtype: torch.dtype
    device = torch.device("cpu")
    next_token = False  # whether each output predicts the label after its own

    @abstractmethod
    def load(self, state: Mapping[str, Tensor]) -> None:
        """Tensors that `state` lacks stay as they are."""

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """[rows, ...]"""

    @abstractmethod
    def cost(self, batch: Batch) -> float:
        """About how many arithmetic operations a row takes."""

    def ingredients(self) -> Iterator[object]:
        """What its outputs depend on, besides the run and the inputs."""
        return iter(())

    def fixed_randomness(self) -> AbstractContextManager[None]:
        """A model that is random even in evaluation mode makes the same draws for every coalition."""
        return seeded(self.device, 0)

    def fit_batches(self, test: TestSet) -> TestSet:
        """The test set in the batches that suit this model, or in the user's own if those matter."""
        given = test.batches[0]
        with self.fixed_randomness():
            try:
                row = self(given.first(1))[0]
            except FedworthError:  # as where BatchNorm takes its statistics from the batch
                row = self(given.first(2))[0]
            regrouped = test.regrouped(_OUTPUT_NUMBERS // max(1, row.numel()))
            first = regrouped.batches[0]
            if not test.batches_were_chosen or list(map(len, test.batches)) == [*map(len, regrouped.batches)]:
                return regrouped
            rows = min(len(given), len(first))
            expected = self(given)[:rows].clone()
            try:
                return regrouped if agree(self(first)[:rows], expected) else test
            except FedworthError:
                return test


def agree(outputs: Tensor, expected: Tensor) -> bool:
    """Whether two ways to run a model differ by no more than rounding."""
    if outputs.numel() != expected.numel():
        return False
    gap = (outputs.reshape(expected.shape).float() - expected.float()).abs_().max()
    return bool(gap <= 1e-4 * expected.float().abs().max())


def by_row(outputs: Tensor, rows: int) -> Tensor:
    """A model that ends in squeeze() drops the row dimension of a batch of one."""
    if outputs.shape[:1] == (rows,):
        return outputs
    if rows == 1:
        return outputs[None]
    raise FedworthError(
        f"The model must return outputs with one row for each label, but gave the shape "
        f"{list(outputs.shape)} for {rows} labels."
    )
