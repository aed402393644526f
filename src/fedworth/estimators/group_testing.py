"""Group testing (Jia et al. 2019)."""

import numpy as np

from fedworth.estimators.base import Z_95, Estimator, Random, ShapleyEstimate
from fedworth.estimators.utility_cache import UtilityCache

_TESTS_PER_COALITION = 8  # at most, on average: a repeated test is free


class GroupTesting(Estimator):
    """φ_i − φ_j is Z times the mean of U(S)·(1[i in S] − 1[j in S]), for S of a random size k.

    The chance of k is (1/k + 1/(n − k)) / Z. The values are those closest to all the differences
    that also sum to U(everyone) − U(nobody).
    """

    name = "group-testing"

    def least_budget(self, n: int) -> int:
        return min(1 << n, 2 * n + 2)

    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        n = cache.n
        equal = (cache.everyone - cache.nobody) / n
        if n == 1:
            return ShapleyEstimate(equal[None])
        budget = min(1 << n, budget or max(1024, 20 * n))
        odds = 1 / np.arange(1, n) + 1 / np.arange(n - 1, 0, -1)
        tests, new = [], set[bytes]()
        for size in random.choice(n - 1, _TESTS_PER_COALITION * max(budget, 256), p=odds / odds.sum()) + 1:
            test = random.permutation(n) < size
            new |= cache.unscored(test[None])
            if cache.evaluations + len(new) > budget:
                break
            tests.append(test)

        coalitions = np.array(tests)
        gains = cache(coalitions) - cache.nobody
        signs = odds.sum() * (coalitions - coalitions.mean(axis=1, keepdims=True))
        errors = (signs * gains[:, :1]).std(axis=0, ddof=1) / np.sqrt(len(tests))
        return ShapleyEstimate(equal + signs.T @ gains / len(tests), Z_95 * errors)
