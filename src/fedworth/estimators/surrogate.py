"""The estimator for many clients."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import sqrt
from typing import Any, Self

import numpy as np

from fedworth import progress
from fedworth.estimators.base import Z_95, Estimator, Random, ShapleyEstimate, pot_noise
from fedworth.estimators.design import Design
from fedworth.estimators.exact import Exact
from fedworth.estimators.game import Coalitions
from fedworth.estimators.herding import HerdedDesign
from fedworth.estimators.kriging import size_terms
from fedworth.estimators.utility_cache import UtilityCache
from fedworth.policy.terms import DEFAULT_PRECISION

DEFAULT_BUDGET = 30_000
_BLOCK = 4000  # coalitions fitted together
_QUICK_FIT = 2000  # coalitions
# Fewer clients leave little to choose from. Among more, choosing gains too little for its time.
_HERDED_CLIENTS = range(7, 33)
# With fewer clients the noise is estimated so roughly that frequent looks stop too soon, and save little.
_LEAST_FOR_SMALL_STEPS = 9


@dataclass(frozen=True)
class Surrogate(Estimator):
    """Fit a smooth model of the game to the coalitions scored, and take that model's Shapley values.

    A budget alone is spent whole. Otherwise the sample grows until the precision is reached.
    A `selective` one chooses coalitions whose errors cancel, where that pays. Results that were saved
    without this setting drew theirs at random.
    """

    name = "surrogate"
    takes_precision = True

    selective: bool = True

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{"selective": False, **settings})

    def least_budget(self, n: int) -> int:
        return Design.least(n)

    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        n = cache.n
        design = (HerdedDesign if self._herds(n) else Design)(n, random)
        most = min(budget or max(DEFAULT_BUDGET, 20 * n), 1 << n)
        spend = most if budget and not precision else min(most, 8 * n + 32)
        while True:
            if spend == 1 << n and n <= Exact.most_clients:
                return Exact().estimate(cache, random, budget, precision)
            found = self.fit(design.grow(min(spend, design.most)), cache)
            assert found.margins is not None
            noise, wanted = pot_noise(found.values[:, 0], found.margins), precision or DEFAULT_PRECISION
            if noise <= wanted or (budget and not precision) or cache.everyone[0] <= cache.nobody[0]:
                return found
            if spend >= min(most, design.most):
                # Noise falls at least as the square root of the sample grows.
                needed = int(1.1 * spend * (noise / wanted) ** 2)
                shortfall = (
                    f"Stopped short at {cache.evaluations:,} coalitions: sampling noise may move "
                    f"{noise:.1%} of a pot, not the {wanted:.1%} wanted. "
                    f"That could take a budget of {min(needed, 1 << n):,}."
                )
                return ShapleyEstimate(found.values, found.margins, shortfall=shortfall)
            spend = min(most, self._next_spend(n, spend, noise, wanted))

    def fit(self, groups: list[Coalitions], cache: UtilityCache) -> ShapleyEstimate:
        """The values from `groups`, which are the coalitions of each size from 1 to n − 1."""
        n, gain = cache.n, cache.everyone - cache.nobody
        cache(np.concatenate(groups))  # in one go, so that the game gets large batches
        values, variance = np.tile(gain / n, (n, 1)), np.zeros(n)
        with progress.task("Fitting the surrogate", len(groups)) as advance:
            for block in _blocks(groups):
                utilities = [cache(group) for group in block]
                terms, term_variance = size_terms(block, utilities, measure_noise=self._herds(n))
                values, variance = values + terms, variance + term_variance
                advance(len(block))
        # The terms sum to 0 over clients but for rounding.
        return ShapleyEstimate(values - (values.sum(axis=0) - gain) / n, Z_95 * np.sqrt(variance))

    def _herds(self, n: int) -> bool:
        return self.selective and n in _HERDED_CLIENTS

    def _next_spend(self, n: int, spend: int, noise: float, wanted: float) -> int:
        """Small steps waste fewer coalitions, but each costs a fit."""
        if self._herds(n) and n >= _LEAST_FOR_SMALL_STEPS and spend < _QUICK_FIT:
            return int(spend * min(2, max(1.1, sqrt(noise / wanted))))
        return max(int(1.25 * spend), min(3 * spend, int(spend * noise / wanted * 1.1)))


def _blocks(groups: list[Coalitions]) -> Iterator[list[Coalitions]]:
    """Neighbouring sizes, few enough to fit together."""
    block: list[Coalitions] = []
    for group in groups:
        if block and sum(map(len, block)) + len(group) > _BLOCK:
            yield block
            block = []
        block.append(group)
    yield block
