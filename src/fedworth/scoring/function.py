"""Models outside PyTorch: a function of NumPy weights and inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedworth.clients import in_order
from fedworth.errors import refusing
from fedworth.run.states import State, as_tensor
from fedworth.scoring.inputs import Batch
from fedworth.scoring.model import Model, by_row
from fedworth.scoring.reading import is_numeric
from fedworth.scoring.test_set import TestSet

Weights = dict[str, NDArray[Any]]
Predict = Callable[[Weights, Any], Any]


def as_weights(initial: State, changed: Mapping[str, Tensor]) -> Weights:
    """Every key of the run, in natural order, in arrays that the caller may keep or change."""
    weights = {}
    for key in map(str, in_order(initial)):
        # Half precision would round a coalition's small differences away.
        is_half = initial[key].is_floating_point() and initial[key].element_size() < 4
        tensor = changed.get(key, initial[key])
        weights[key] = tensor.to(torch.float32 if is_half else initial[key].dtype, copy=True).numpy()
    return weights


class PredictFunction(Model):
    """`predict(weights, inputs)`. Inputs that are not arrays, such as a DataFrame, keep their type."""

    name = "predict"

    def __init__(self, predict: Predict, initial: State, dtype: torch.dtype) -> None:
        self._predict, self._initial, self.dtype = predict, initial, dtype
        self._weights = as_weights(initial, {})
        self.table: Any = None

    def read(self, source: Any, seed: int) -> TestSet:
        if isinstance(source, tuple | list) and len(source) == 2 and _is_table(source[0]):
            self.table, source = source[0], (_in_numbers(source[0]), source[1])
        return TestSet(source, seed)

    def load(self, state: Mapping[str, Tensor]) -> None:
        self._weights = as_weights(self._initial, state)

    def __call__(self, batch: Batch) -> Tensor:
        with refusing("predict(weights, inputs) fails on the test set", Exception):
            returned = self._predict(dict(self._weights), self._inputs(batch))
        with refusing("predict(weights, inputs) must return an array of numbers", TypeError, ValueError):
            outputs = by_row(as_tensor(returned), len(batch))
        return outputs.to(self.dtype if outputs.is_floating_point() else torch.int64, copy=True)

    def cost(self, batch: Batch) -> float:
        return 2 * sum(array.size for array in self._weights.values())

    def _inputs(self, batch: Batch) -> Any:
        if self.table is not None:
            places = batch.rows if batch.picks is None else batch.picks.tolist()
            if isinstance(self.table, list) and isinstance(places, list):
                return [self.table[place] for place in places]
            rows = getattr(self.table, "iloc", self.table)[places]
            return rows.copy() if hasattr(rows, "copy") else rows
        arrays = [tensor.numpy().copy() for tensor in batch.inputs]
        if batch.inputs.named:
            return dict(zip(batch.inputs.named, arrays, strict=True))
        return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _is_table(inputs: Any) -> bool:
    """A DataFrame, a sparse matrix or texts."""
    is_text = isinstance(inputs, list | np.ndarray) and len(inputs) > 0 and isinstance(inputs[0], str)
    return is_text or hasattr(inputs, "iloc") or hasattr(inputs, "tocsr")


def _in_numbers(table: Any) -> NDArray[Any]:
    """What stands for the rows in the test set's hash."""
    import pandas as pd

    if hasattr(table, "tocsr"):
        table = [f"{row.indices.tolist()} {row.data.tolist()}" for row in table.tocsr()]
    elif is_numeric(table):
        return np.asarray(table)
    return pd.util.hash_pandas_object(pd.DataFrame(table), index=False).to_numpy().view(np.int64)
