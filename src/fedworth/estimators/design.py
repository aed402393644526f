"""Which coalitions the surrogate scores."""

import heapq
from math import comb

import numpy as np

from fedworth.estimators.base import Random
from fedworth.estimators.game import Coalitions

MOST_OF_A_SIZE = 4000  # they are fitted together, at a cost that is cubic in their number
_FALL_OFF = 0.7  # small coalitions differ the most, so they get the most of the budget


class Design:
    """Coalitions of each size from 1 to n − 1. It can grow, and keeps what it has."""

    def __init__(self, n: int, random: Random) -> None:
        self._n, self._random = n, random
        self._room = {size: _count(n, size, MOST_OF_A_SIZE) if size > 1 else n for size in range(1, n)}
        self._drawn: dict[int, dict[bytes, Coalitions]] = {size: {} for size in self._room}
        self._uses = {size: np.zeros(n) for size in self._room}
        self.most = 2 + sum(self._room.values())

    @staticmethod
    def least(n: int) -> int:
        """Nobody, everyone, each client alone, and two coalitions of every other size."""
        return min(1 << n, 3 * n - 2) if n > 1 else 2

    def grow(self, budget: int) -> list[Coalitions]:
        """The coalitions of each size, `budget` in all with nobody and everyone."""
        for size, count in self._allocate(budget - 2).items():
            self._draw(size, count)
        return [np.array(list(drawn.values())) for drawn in self._drawn.values()]

    def _allocate(self, total: int) -> dict[int, int]:
        counts = {size: self._n if size == 1 else 2 for size in self._room}

        def claim(size: int) -> tuple[float, int]:
            return (counts[size] + 0.5) * size**_FALL_OFF, size

        claims = sorted(claim(size) for size in counts if counts[size] < self._room[size])
        for _ in range(total - sum(counts.values())):
            _, size = heapq.heappop(claims)
            counts[size] += 1
            if counts[size] < self._room[size]:
                heapq.heappush(claims, claim(size))
        return counts

    def _draw(self, size: int, count: int) -> None:
        """Each new coalition takes the clients used least so far, less strictly after each repeat."""
        drawn, uses, repeats = self._drawn[size], self._uses[size], 0
        while len(drawn) < count:
            coalition = np.zeros(self._n, bool)
            coalition[np.argsort(uses + (1 + repeats) * self._random.random_sample(self._n))[:size]] = True
            key = np.packbits(coalition).tobytes()
            repeats = repeats + 1 if key in drawn else 0
            if not repeats:
                drawn[key] = coalition
                uses += coalition


def _count(n: int, size: int, most: int) -> int:
    # Any size from 8 to n − 8 has more coalitions than that.
    return min(most, comb(n, min(size, n - size, 8)))
