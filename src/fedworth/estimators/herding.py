"""For few clients: choose coalitions whose errors cancel."""

import numpy as np
from numpy.typing import NDArray

from fedworth.estimators.base import Random
from fedworth.estimators.design import MOST_OF_A_SIZE, Design
from fedworth.estimators.game import Coalitions

_LEAST_CANDIDATES, _CANDIDATES_EACH = 128, 16
_STEP = 1.25  # the sizes take turns, so that each makes up for the others


class HerdedDesign(Design):
    """Of many random coalitions, it takes those least like all that it has (Chen, Welling and Smola 2010).

    The fit finds what each client adds on its own. Its errors come from what pairs and larger groups add,
    and those cancel in a sample that holds every group about as often as all coalitions do.
    """

    def __init__(self, n: int, random: Random) -> None:
        super().__init__(n, random)
        self._herd = np.zeros((0, n), bool)

    def grow(self, budget: int) -> list[Coalitions]:
        step = max(self.least(self._n), int(_STEP * len(self._herd)))
        while step < min(budget, MOST_OF_A_SIZE):
            super().grow(step)
            step = int(_STEP * step) + 1
        return super().grow(budget)

    def _draw(self, size: int, count: int) -> None:
        drawn = self._drawn[size]
        # Beyond what is fitted together, choosing costs more than it gains.
        while wanted := max(0, min(count - len(drawn), MOST_OF_A_SIZE - len(self._herd))):
            candidates = self._candidates(size, _LEAST_CANDIDATES + _CANDIDATES_EACH * wanted)
            chosen = candidates[_least_alike(candidates, size, self._herd, wanted)]
            drawn |= {np.packbits(coalition).tobytes(): coalition for coalition in chosen}
            self._uses[size] += chosen.sum(axis=0)
            self._herd = np.concatenate([self._herd, chosen])
        super()._draw(size, count)

    def _candidates(self, size: int, tries: int) -> Coalitions:
        """Distinct, and not yet drawn."""
        tried = self._random.random_sample((tries, self._n)).argsort(axis=1) < size
        distinct = dict(zip(map(bytes, np.packbits(tried, axis=1)), range(tries), strict=True))
        new: Coalitions = tried[[row for key, row in distinct.items() if key not in self._drawn[size]]]
        return new


def _least_alike(candidates: Coalitions, size: int, herd: Coalitions, count: int) -> list[int]:
    """The rows of up to `count` candidates, each chosen as if those before it had joined the herd."""
    likeness, members = _likeness(herd.shape[1], size), candidates.astype(np.float32)
    sizes, crowding = herd.sum(axis=1), np.zeros(len(members))
    for other in np.unique(sizes):
        crowding += likeness[other][(members @ herd[sizes == other].T).astype(int)].sum(axis=1)
    rows: list[int] = []
    for _ in range(min(count, len(members))):
        rows.append(row := int(crowding.argmin()))
        crowding += likeness[size][(members @ members[row]).astype(int)]
        crowding[row] = np.inf
    return rows


def _likeness(n: int, size: int) -> NDArray[np.int64]:
    """[another coalition's size, the members in common]. Whole numbers, so every machine chooses alike."""
    other, shared = np.arange(n)[:, None].clip(1), np.arange(size + 1)
    correlation = (n * shared - size * other) / np.sqrt(size * (n - size) * other * (n - other))
    # A client's value is thrown off by what it does with two or more others: the third power and up.
    higher = correlation * (1 + correlation)
    likeness: NDArray[np.int64] = np.rint(2**20 * correlation * higher * higher).astype(np.int64)
    return likeness
