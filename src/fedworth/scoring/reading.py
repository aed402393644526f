"""Data sets as users hand them over."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedworth.errors import FedworthError, refusing
from fedworth.run.arithmetic import seeded
from fedworth.run.states import as_tensor, is_finite
from fedworth.scoring.inputs import Batch, Inputs

IGNORED = -100  # a label that does not count, as in PyTorch and Hugging Face
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_ROWS_AT_ONCE = 256


def read_batches(source: Any, name: str, seed: int, next_token: bool = False) -> list[Batch]:
    """With `next_token`, text that has no labels is its own."""
    batches, start = [], 0
    # A loader may shuffle or augment. The seed fixes that, and the caller's generator stays as it was.
    with seeded(torch.device("cpu"), seed), refusing(f"Cannot read the {name}", Exception):
        for given in _batches(source, next_token):
            batch = Batch(*_pair(given, name, next_token), start)
            if not comes_in_batches(source) and not batch.divisible:
                sizes = " and ".join(str(len(tensor)) for tensor in batch.inputs)
                raise FedworthError(f"The {name} has {sizes} inputs but {len(batch)} labels.")
            batches += [batch] if len(batch) else []
            start += len(batch)
    if not batches:
        raise FedworthError(f"The {name} is empty.")
    return batches


def read_examples(source: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All of a data set, as one tensor of inputs and one of labels."""
    batches = read_batches(source, name, seed=0)
    if any(len(list(batch.inputs)) > 1 or not batch.divisible for batch in batches):
        raise FedworthError(f"The simulator trains on one tensor of inputs, and the {name} has others.")
    with refusing(f"Cannot read the {name}", RuntimeError):
        inputs = torch.cat([tensor for batch in batches for tensor in batch.inputs])
        labels = torch.cat([batch.labels for batch in batches])
    if not is_finite(inputs):
        raise FedworthError(f"The {name} has non-finite inputs (NaN or infinity).")
    return inputs.to(dtype) if inputs.is_floating_point() else inputs, labels


def comes_in_batches(source: Any) -> bool:
    """Whether the user chose the batches."""
    return isinstance(source, DataLoader | Iterator) or (_is_list(source) and not _is_row(source[0]))


def _is_list(source: Any) -> bool:
    return isinstance(source, list) and bool(source) and all(isinstance(x, tuple | Mapping) for x in source)


def _is_row(item: Any) -> bool:
    """A row has a single number for a label, or a single sequence of tokens."""
    if isinstance(item, Mapping) and "input_ids" in item:
        return np.ndim(item["input_ids"][0]) == 0
    parts = item.values() if isinstance(item, Mapping) else item[-1:]
    return any(np.isscalar(part) or getattr(part, "ndim", 1) == 0 for part in parts)


def _batches(source: Any, next_token: bool) -> Iterable[Any]:
    if comes_in_batches(source):
        return source  # type: ignore[no-any-return]
    # A Hugging Face data set is not a torch one, but serves rows in the same way.
    if _is_list(source) or isinstance(source, Dataset) or hasattr(source, "__getitems__"):
        groups = DataLoader(source, batch_size=_ROWS_AT_ONCE, collate_fn=list)
        return (_collate(list(alike)) for rows in groups for _, alike in groupby(rows, _shapes))
    return [{"input_ids": source} if next_token and isinstance(source, Tensor | np.ndarray) else source]


def _shapes(row: Any) -> object:
    """Rows of unequal length, such as unpadded text, go in different batches."""
    if isinstance(row, Mapping | tuple):
        return [_shapes(part) for part in (row.values() if isinstance(row, Mapping) else row)]
    return len(row) if isinstance(row, list) else getattr(row, "shape", None)


def _collate(rows: list[Any]) -> Any:
    """Like torch's own, except that a list of numbers is one row's vector."""
    if isinstance(rows[0], Mapping):
        return {key: _collate([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple) or (
        isinstance(rows[0], list) and any(isinstance(x, Tensor) for x in rows[0])
    ):
        return tuple(_collate(list(column)) for column in zip(*rows, strict=True))
    return torch.stack(rows) if isinstance(rows[0], Tensor) else np.asarray(rows)


def _pair(batch: Any, name: str, next_token: bool) -> tuple[Inputs, Tensor]:
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        if key is None and not (next_token and "input_ids" in batch):
            raise FedworthError(
                f"The {name} has no labels: none of its keys is one of {', '.join(_LABEL_KEYS)}."
            )
        batch = {other: batch[other] for other in batch if other != key}, batch[key] if key else _text(batch)
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise FedworthError(
            f"The {name} must be a pair (inputs, labels), a dict with labels, or a Dataset or DataLoader of "
            f"those, not this {type(batch).__name__}."
        )
    if not is_numeric(batch[-1]):
        raise FedworthError(
            f"The {name}'s labels must be numbers. Turn the names of classes into 0, 1, 2, ..."
        )
    given, labels = list(batch[:-1]), as_tensor(batch[-1])
    if isinstance(given[0], Inputs):
        inputs = given[0]
    elif isinstance(given[0], Mapping):
        inputs = Inputs(named={key: as_tensor(data) for key, data in given[0].items() if is_numeric(data)})
    else:
        several = isinstance(given[0], tuple | list) and _are_arguments(given[0], len(labels))
        inputs = Inputs(tuple(map(as_tensor, given[0] if several else given)))
    if not list(inputs):
        raise FedworthError(f"The {name} has no numeric inputs.")
    if not is_finite(labels):
        raise FedworthError(f"The {name} has non-finite labels (NaN or infinity).")
    return inputs, labels


def _are_arguments(parts: Any, rows: int) -> bool:
    """As opposed to a list of rows."""
    return all(isinstance(part, Tensor | np.ndarray) for part in parts) and (
        len(parts) != rows or all(part.shape[:1] == (rows,) for part in parts)
    )


def _text(batch: Mapping[str, Any]) -> Tensor:
    """The tokens as labels. Padding is not predicted, and nor is anything from padding."""
    tokens = as_tensor(batch["input_ids"]).long()
    if "attention_mask" not in batch:
        return tokens
    padding = as_tensor(batch["attention_mask"]) == 0
    return tokens.masked_fill(padding | torch.nn.functional.pad(padding, (1, -1)), IGNORED)


def is_numeric(column: Any) -> bool:
    return isinstance(column, Tensor) or np.asarray(column).dtype.kind in "biuf"
