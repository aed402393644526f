"""The estimators that sample nothing."""

from math import comb

import numpy as np

from fedworth.estimators.base import Estimator, Random, ShapleyEstimate
from fedworth.estimators.utility_cache import UtilityCache

_AT_ONCE = 2**14


class Exact(Estimator):
    """φ_i = Σ over S without i of (U(S + i) − U(S)) / (n · C(n − 1, |S|))  (Shapley 1953)."""

    name = "exact"
    most_clients = 20
    takes_precision = True

    def least_budget(self, n: int) -> int:
        return 1 << n

    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        n = cache.n
        coalitions = np.stack([np.arange(2**n) >> i & 1 == 1 for i in range(n)], axis=1)
        utilities, sizes = cache(coalitions), coalitions.sum(axis=1)
        weights = np.array([1 / (n * comb(n - 1, size)) for size in range(n)])
        values = np.zeros((n, utilities.shape[1]))
        for i in range(n):
            for without in np.array_split(np.flatnonzero(~coalitions[:, i]), 1 + 2**n // _AT_ONCE):
                gains = utilities[without + 2**i] - utilities[without]
                values[i] += np.einsum("s,sc->c", weights[sizes[without]], gains)
        return ShapleyEstimate(values)


class LeaveOneOut(Estimator):
    """U(everyone) − U(everyone but i). A baseline: it is not the Shapley value."""

    name = "leave-one-out"

    def least_budget(self, n: int) -> int:
        return min(n + 2, 1 << n)

    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        return ShapleyEstimate(cache.everyone - cache(~np.eye(cache.n, dtype=bool)))
