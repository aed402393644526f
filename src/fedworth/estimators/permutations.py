"""Truncated Monte Carlo (Ghorbani and Zou 2019), as Algorithms 4 and 5 of Alshahrani (2023)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedworth.errors import FedworthError, whole_number
from fedworth.estimators.base import Estimator, Random, ShapleyEstimate
from fedworth.estimators.game import Coalitions, Floats
from fedworth.estimators.utility_cache import UtilityCache

Orders = NDArray[np.intp]  # [permutations, clients]
MOST_PERMUTATIONS = 20_000


@dataclass(frozen=True)
class Tmc(Estimator):
    """The mean marginal contribution over random orders of the clients.

    An order is cut off once its score is within `tolerance` × the gain of U(everyone). Without `of_gain`
    that is `tolerance` × U(everyone), as in the paper, which cuts off everything if the gain is small.
    Sampling stops when `patience` iterations in a row each changed the values by less than `change` on
    average, but not before `least_permutations`. `together` permutations advance side by side.
    """

    name = "tmc"

    tolerance: float = 0.01
    change: float = 0.01
    patience: int = 5
    least_permutations: int = 100
    together: int = 100
    of_gain: bool = True

    def __post_init__(self) -> None:
        for name in ("tolerance", "change"):
            if not isinstance(getattr(self, name), int | float) or not 0 <= getattr(self, name) < 1:
                raise FedworthError(f"`{name}` must be from 0 to below 1, not {getattr(self, name)!r}.")
        for name in ("patience", "least_permutations", "together"):
            whole_number(f"`{name}`", getattr(self, name), least=1)

    @classmethod
    def as_printed(cls) -> Tmc:
        """The paper's own rule, which can stop by chance at the second iteration."""
        return cls(patience=1, least_permutations=1, together=1, of_gain=False)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{"of_gain": False, **settings})  # release 0.2 had only the paper's cut-off

    def iteration(self, n: int, random: Random) -> Orders:
        return random.permutation(n)[None]

    def least_budget(self, n: int) -> int:
        return min(1 << n, 2 + 2 * (n - 1) * len(self.iteration(n, Random(0))))

    def estimate(
        self, cache: UtilityCache, random: Random, budget: int | None, precision: float | None
    ) -> ShapleyEstimate:
        n, each = cache.n, len(self.iteration(cache.n, Random(0)))
        total, squares = np.zeros((n, len(cache.nobody))), np.zeros(n)
        count = quiet = 0
        shortfall = None
        # The paper's rule takes one order at a time, and would lose all that its truncation saves.
        ahead = cache.bulk // self.together if self.together > 1 else 0
        while quiet < self.patience or count * each < self.least_permutations:
            wave = [self.iteration(n, random) for _ in range(math.ceil(self.together / each))]
            wave = wave if budget is None else _affordable(wave, cache, budget)
            if not wave or (count > 1 and count * each >= MOST_PERMUTATIONS):
                limit = (
                    f"{MOST_PERMUTATIONS:,} permutations" if wave else f"the budget of {budget:,} coalitions"
                )
                shortfall = f"{self.name} reached {limit} before its values had settled."
                break
            marginals = self._marginals(np.concatenate(wave), cache, ahead)
            for gains in marginals.reshape(len(wave), each, n, -1).mean(1):
                before = total[:, 0] / max(1, count)
                total, squares, count = total + gains, squares + gains[:, 0] ** 2, count + 1
                after = total[:, 0] / count
                change = np.mean(np.abs(after - before) / np.maximum(np.abs(after), 1e-12))
                quiet = quiet + 1 if count > 1 and change < self.change else 0
        values = total / count
        variance = (squares / count - values[:, 0] ** 2).clip(0) / (count - 1)
        return ShapleyEstimate(values, stdtrit(count - 1, 0.975) * np.sqrt(variance), count * each, shortfall)

    def _marginals(self, orders: Orders, cache: UtilityCache, ahead: int) -> Floats:
        """[permutations, clients, columns]. A step of all the orders, or `ahead` steps, is one batch."""
        coalitions = np.zeros(orders.shape, bool)
        scores = np.tile(cache.nobody, (len(orders), 1))
        gains = np.zeros((*orders.shape, len(cache.nobody)))
        near = self.tolerance * abs(cache.everyone[0] - (cache.nobody[0] if self.of_gain else 0))
        for step, joining in enumerate(orders.T):
            going = np.flatnonzero(np.abs(cache.everyone[0] - scores[:, 0]) >= near)
            if not len(going):
                break
            if ahead > 1 and step % ahead == 0:
                cache.expect(_openings(orders[going], np.arange(step, step + ahead)))
            coalitions[going, joining[going]] = True
            reached = cache(coalitions[going])
            gains[going, joining[going]], scores[going] = reached - scores[going], reached
        return gains


@dataclass(frozen=True)
class AdjustedTmc(Tmc):
    """An iteration is n orders, and each client comes first in one of them."""

    name = "adjusted-tmc"
    most_clients = 200

    def iteration(self, n: int, random: Random) -> Orders:
        return np.array([[first, *random.permutation(np.delete(np.arange(n), first))] for first in range(n)])


def _openings(orders: Orders, steps: Orders) -> Coalitions:
    """Who has joined in each order after each of `steps`."""
    return (np.argsort(orders)[:, None] <= steps[:, None]).reshape(-1, orders.shape[1])


def _affordable(wave: list[Orders], cache: UtilityCache, budget: int) -> list[Orders]:
    """The leading iterations that fit the budget even if none of their orders is cut off."""
    new: set[bytes] = set()
    for count, orders in enumerate(wave):
        for order in orders:
            new |= cache.unscored(_openings(order[None], np.arange(cache.n)))
        if cache.evaluations + len(new) > budget:
            return wave[:count]
    return wave
