"""The test set, read once so that every coalition faces the same rows."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedworth.errors import FedworthError, refusing
from fedworth.run.states import as_tensor, is_finite
from fedworth.scoring.inputs import Inputs

FOLDS = 40
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_BATCH_NUMBERS = 2**19
_BATCH_ROWS = 1024
_TOKEN_COST = 64  # an integer input usually becomes an embedding


class TestSet:
    """Batches of inputs on the model's device, their labels, and a random fold for each row."""

    __test__ = False  # despite the name, not for pytest to collect

    def __init__(self, source: Any, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        pairs = _read(source, "test set", seed)
        with refusing("The test set's labels differ in shape", RuntimeError):
            self.labels = torch.cat([labels for _, labels in pairs])
        self.rows = len(self.labels)
        if self.rows < 2:
            raise FedworthError("The test set has one row. Values and their intervals need at least two.")
        self.fold_count = min(FOLDS, self.rows)
        self.folds = (
            torch.randperm(self.rows, generator=torch.Generator().manual_seed(seed)) % self.fold_count
        )
        self.batches = [
            batch.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))
            for batch in _rebatched([inputs for inputs, _ in pairs])
        ]

    @property
    def examples(self) -> list[tuple[Any, Tensor]]:
        """The same rows in the same order, as a test set that can be read again."""
        labels = self.labels.split([batch.rows for batch in self.batches])
        on_cpu = (batch.map(Tensor.cpu) for batch in self.batches)
        return list(zip(on_cpu, labels, strict=True))


def read_examples(source: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All of a data set, as one tensor of inputs and one of labels."""
    pairs = _read(source, name, seed=0)
    if any(len(list(inputs)) > 1 for inputs, _ in pairs):
        raise FedworthError(f"The simulator trains on one tensor of inputs, and the {name} has several.")
    with refusing(f"Cannot read the {name}", RuntimeError):
        inputs = torch.cat([tensor for inputs, _ in pairs for tensor in inputs])
        return inputs.to(dtype) if inputs.is_floating_point() else inputs, torch.cat(
            [labels for _, labels in pairs]
        )


def _read(source: Any, name: str, seed: int) -> list[tuple[Inputs, Tensor]]:
    # A loader may shuffle or augment. The seed fixes that, and the caller's generator stays as it was.
    with torch.random.fork_rng(devices=[]), refusing(f"Cannot read the {name}", Exception):
        torch.default_generator.manual_seed(seed)
        pairs = [_checked_pair(batch, name) for batch in _batches(source)]
    if not any(len(labels) for _, labels in pairs):
        raise FedworthError(f"The {name} is empty.")
    return [(inputs, labels) for inputs, labels in pairs if len(labels)]


def _batches(source: Any) -> Iterable[Any]:
    if isinstance(source, DataLoader | Iterator):
        return source
    is_rows = False
    if isinstance(source, list) and source and all(isinstance(item, tuple | Mapping) for item in source):
        # Items with a single number for a label are rows. Others are batches.
        parts = source[0].values() if isinstance(source[0], Mapping) else source[0][-1:]
        is_rows = any(np.isscalar(part) or getattr(part, "ndim", 1) == 0 for part in parts)
        if not is_rows:
            return source
    # A Hugging Face data set is not a torch one, but serves rows in the same way.
    if is_rows or isinstance(source, Dataset) or hasattr(source, "__getitems__"):
        return DataLoader(source, batch_size=256, collate_fn=_collate)
    return [source]


def _collate(rows: list[Any]) -> Any:
    """Like torch's own, except that a list of numbers is one row's vector."""
    if isinstance(rows[0], Mapping):
        return {key: _collate([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple) or (
        isinstance(rows[0], list) and any(isinstance(x, Tensor) for x in rows[0])
    ):
        return tuple(_collate(list(column)) for column in zip(*rows, strict=True))
    return torch.stack(rows) if isinstance(rows[0], Tensor) else np.asarray(rows)


def _checked_pair(batch: Any, name: str) -> tuple[Inputs, Tensor]:
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        if key is None:
            raise FedworthError(
                f"The {name} has no labels: none of its keys is one of {', '.join(_LABEL_KEYS)}."
            )
        batch = {other: batch[other] for other in batch if other != key}, batch[key]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise FedworthError(
            f"The {name} must be a pair (inputs, labels), a dict with labels, or a Dataset or DataLoader of "
            f"those, not this {type(batch).__name__}."
        )
    if not _is_numeric(batch[-1]):
        raise FedworthError(
            f"The {name}'s labels must be numbers. RoundIndex the names of classes into 0, 1, 2, ..."
        )
    given, labels = list(batch[:-1]), as_tensor(batch[-1])
    if isinstance(given[0], Inputs):
        inputs = given[0]
    elif isinstance(given[0], Mapping):
        inputs = Inputs(named={key: as_tensor(data) for key, data in given[0].items() if _is_numeric(data)})
    else:
        several = isinstance(given[0], tuple | list) and all(
            isinstance(part, Tensor | np.ndarray) and part.shape[:1] == labels.shape[:1] for part in given[0]
        )
        inputs = Inputs(tuple(map(as_tensor, given[0] if several else given)))
    if not list(inputs):
        raise FedworthError(f"The {name} has no numeric inputs.")
    for tensor in inputs:
        if len(tensor) != len(labels):
            raise FedworthError(f"The {name} has {len(tensor)} inputs but {len(labels)} labels.")
    for part, tensors in [("inputs", list(inputs)), ("labels", [labels])]:
        if not all(map(is_finite, tensors)):
            raise FedworthError(f"The {name} has non-finite {part} (NaN or infinity).")
    return inputs, labels


def _is_numeric(column: Any) -> bool:
    return isinstance(column, Tensor) or np.asarray(column).dtype.kind in "biuf"


def _rebatched(batches: list[Inputs]) -> Iterator[Inputs]:
    """Batches that are large enough to be quick and small enough to fit, whatever size they came in."""
    for _, alike in groupby(batches, key=lambda batch: ([t.shape[1:] for t in batch], list(batch.named))):
        parts = list(alike)
        joined = [torch.cat(column) if len(parts) > 1 else column[0] for column in zip(*parts, strict=True)]
        cost = sum(t.shape[1:].numel() * (1 if t.is_floating_point() else _TOKEN_COST) for t in joined)
        rows = min(_BATCH_ROWS, max(8, _BATCH_NUMBERS // max(1, cost)))
        yield from parts[0].holding(joined).split(rows)
