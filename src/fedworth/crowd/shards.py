"""One device's data, checked and laid out for the compiled solver."""

from typing import Any

import numpy as np

from fedworth.clients import Client
from fedworth.crowd.domains import Floats
from fedworth.errors import FedworthError, refusing


class Shard:
    """`data` is (inputs, labels). The inputs are an array [rows, features] or a SciPy sparse matrix."""

    def __init__(self, name: Client, data: Any, hinge: bool, intercept: bool) -> None:
        from scipy import sparse

        with refusing(
            f"The data of {name!r} must be a pair of numbers (inputs, labels)", TypeError, ValueError
        ):
            inputs, labels = data
            inputs = inputs if sparse.issparse(inputs) else np.asarray(inputs)
            inputs = inputs.astype(np.float32 if inputs.dtype == np.float32 else np.float64, copy=False)
            self.labels: Floats = np.asarray(labels).astype(np.float64).ravel()
        if inputs.ndim != 2 or inputs.shape[0] != len(self.labels) or not min(inputs.shape):
            raise FedworthError(
                f"{name!r} has inputs of shape {list(inputs.shape)} and {len(self.labels)} labels. "
                "It needs [rows, features], with at least one row and a label for each."
            )
        rows, self.features = inputs.shape
        ones = np.ones((rows, int(intercept)), inputs.dtype)
        self.rows: tuple[Any, Any, Any]
        if sparse.issparse(inputs):
            matrix = sparse.hstack(
                [sparse.coo_array(inputs), sparse.coo_array(ones)]
            ).tocsr()  # sums duplicates
            self.rows = matrix.data, matrix.indices.astype(np.uint32), matrix.indptr.astype(np.int64)
            self.norms: Floats = np.asarray(matrix.astype(np.float64).power(2).sum(axis=1)).ravel()
        else:
            matrix = np.hstack([inputs, ones]) if intercept else inputs
            self.rows = matrix.ravel(), None, np.arange(rows + 1) * matrix.shape[1]
            self.norms = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
        for row in np.flatnonzero(~((self.norms < 1e100) & (abs(self.labels) < 1e50)))[:1]:
            raise FedworthError(
                f"Row {row + 1} of {name!r} holds a number that is missing, infinite or huge."
            )
        self.classes = set(np.unique(self.labels).tolist()) if hinge else set()
        if hinge:
            self.labels = np.where(self.labels > 0, 1.0, -1.0)
        self.duals = np.zeros(rows)
