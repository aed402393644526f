"""The test set, read once so that every coalition faces the same rows."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedworth.errors import FedworthError, refusing
from fedworth.run.states import as_tensor, is_finite

FOLDS = 40
_BATCH_NUMBERS = 2**19
_BATCH_ROWS = 1024
_TOKEN_COST = 64  # an integer input usually becomes an embedding


class TestSet:
    """Batches of inputs on the model's device, their labels, and a random fold for each row."""

    __test__ = False  # despite the name, not for pytest to collect

    def __init__(self, source: Any, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        pairs = _read(source, "test set", seed)
        self.labels = torch.cat([labels for _, labels in pairs])
        self.rows = len(self.labels)
        if self.rows < 2:
            raise FedworthError("The test set has one row. Values and their intervals need at least two.")
        self.fold_count = min(FOLDS, self.rows)
        self.folds = (
            torch.randperm(self.rows, generator=torch.Generator().manual_seed(seed)) % self.fold_count
        )
        self.batches = [
            batch.to(device, dtype if batch.is_floating_point() else None)
            for batch in _rebatched([inputs for inputs, _ in pairs])
        ]


def read_examples(source: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All of a data set, as one tensor of inputs and one of labels."""
    with refusing(f"Cannot read the {name}", RuntimeError):
        inputs, labels = (torch.cat(parts) for parts in zip(*_read(source, name, seed=0), strict=True))
    return inputs.to(dtype) if inputs.is_floating_point() else inputs, labels


def _read(source: Any, name: str, seed: int) -> list[tuple[Tensor, Tensor]]:
    if isinstance(source, Dataset):
        source = DataLoader(source, batch_size=256)
    if not isinstance(source, DataLoader):
        if not isinstance(source, tuple | list) or len(source) != 2:
            raise FedworthError(
                f"The {name} must be a pair (inputs, labels), a Dataset or a DataLoader, "
                f"not this {type(source).__name__}."
            )
        source = [source]
    # A loader may shuffle or augment. The seed fixes that, and the caller's generator stays as it was.
    with torch.random.fork_rng(devices=[]), refusing(f"Cannot read the {name}", Exception):
        torch.default_generator.manual_seed(seed)
        pairs = [_checked_pair(batch, name) for batch in source]
    if not any(len(labels) for _, labels in pairs):
        raise FedworthError(f"The {name} is empty.")
    return pairs


def _checked_pair(batch: Any, name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise FedworthError(f"Each item of the {name} must be a pair (inputs, labels).")
    inputs, labels = map(as_tensor, batch)
    if len(inputs) != len(labels):
        raise FedworthError(f"The {name} has {len(inputs)} inputs but {len(labels)} labels.")
    for part, tensor in [("inputs", inputs), ("labels", labels)]:
        if not is_finite(tensor):
            raise FedworthError(f"The {name} has non-finite {part} (NaN or infinity).")
    return inputs, labels


def _rebatched(batches: list[Tensor]) -> Iterator[Tensor]:
    """Batches that are large enough to be quick and small enough to fit, whatever size they came in."""
    for shape, alike in groupby(batches, key=lambda batch: batch.shape[1:]):
        parts = list(alike)
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        cost = max(1, shape.numel()) * (1 if joined.is_floating_point() else _TOKEN_COST)
        yield from joined.split(min(_BATCH_ROWS, max(8, _BATCH_NUMBERS // cost)))
