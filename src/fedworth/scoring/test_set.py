"""The test set, read once so that every coalition faces the same rows."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Batch, joined
from fedworth.scoring.reading import comes_in_batches, read_batches

FOLDS = 40
_BATCH_NUMBERS = 2**19  # of the inputs
_BATCH_ROWS = 1024
_TOKEN_COST = 64  # an integer input usually becomes an embedding


class TestSet:
    """Batches of inputs and labels, and a random fold for each row."""

    __test__ = False  # despite the name, not for pytest to collect

    def __init__(self, source: Any, seed: int, next_token: bool = False) -> None:
        with _rewound(source):
            self.batches = self._as_read = read_batches(source, "test set", seed, next_token)
        self.batches_were_chosen = comes_in_batches(source)
        self.rows: int = self.batches[-1].rows.stop
        if self.rows < 2:
            raise FedworthError("The test set has one row. Values and their intervals need at least two.")
        self.fold_count = min(FOLDS, self.rows)
        order = torch.randperm(self.rows, generator=torch.Generator().manual_seed(seed))
        self.folds = order % self.fold_count
        self.shuffled = order.argsort()  # the rows, so that any run of them is spread evenly over the folds

    def sha256(self, agreed: str | None = None) -> str:
        """A hash of the rows in their order, whatever their batches, precision and device.

        Release 0.2.0 left out the names of several inputs. That hash is given only if it is the `agreed` one.
        """
        columns = self._column_hashes()
        plain, names = hashlib.sha256(b"".join(columns)).hexdigest(), list(self._as_read[0].inputs.named)
        if len(names) < 2 or plain == agreed:
            return plain
        named = sorted(zip(names, (column.hex() for column in columns), strict=False))
        return hashlib.sha256(json.dumps(named).encode() + columns[-1]).hexdigest()

    def _column_hashes(self) -> list[bytes]:
        hashes = []
        for parts in zip(*([*batch.inputs, batch.labels] for batch in self._as_read), strict=True):
            column = hashlib.sha256(f"{self.rows} x {parts[0].shape[1:].numel()}".encode())
            for part in parts:
                plain = part.to(torch.float32 if part.is_floating_point() else torch.int64)
                column.update(plain.contiguous().numpy().data)
            hashes.append(column.digest())
        return hashes

    def as_source(self) -> list[tuple[Any, Tensor]]:
        """The same batches, in a form that can be sent elsewhere and read again."""
        return [(batch.inputs.map(Tensor.cpu), batch.labels) for batch in self.batches]

    def holding(self, batches: list[Batch]) -> TestSet:
        """The same rows, in other batches."""
        changed = copy.copy(self)
        changed.batches = batches
        return changed

    def regrouped(self, most_rows: int) -> TestSet:
        """In batches that are large enough to be quick and small enough to fit."""
        return self.holding(list(_regrouped(self.batches, min(most_rows, _BATCH_ROWS))))


@contextmanager
def _rewound(loader: Any) -> Iterator[None]:
    """A loader with a generator of its own shuffles as it did the first time, and is left as it was."""
    samplers = (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    owned = (getattr(owner, "generator", None) for owner in (loader, *samplers))
    states = [(own, own.get_state()) for own in owned if isinstance(own, torch.Generator)]
    for generator, _ in states:
        generator.manual_seed(generator.initial_seed())
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _regrouped(batches: list[Batch], most_rows: int) -> Iterator[Batch]:
    for _, alike in groupby(batches, lambda batch: batch.form):
        whole = joined(list(alike))
        cost = sum(t.shape[1:].numel() * (1 if t.is_floating_point() else _TOKEN_COST) for t in whole.inputs)
        fitting = _BATCH_NUMBERS / max(1, cost)
        # Large images still go several at a time, and volumes one by one.
        yield from whole.split(max(1, min(most_rows, int(max(fitting, min(8, 4 * fitting))))))
