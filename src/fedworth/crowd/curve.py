"""The score against the data, fitted to a pilot's coalitions.

    score = limit − B / rows^½ − C / size^p        B ≥ 0, C ≥ 0

`rows` is all the data of a group, and `size` that of the device which holds its typical row. Under a
fixed number of epochs the size sets the steps in a round, so a training that stops short of
convergence gains from larger devices, and not from more of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.crowd.domains import Floats

# A small pilot cannot measure the power of the rows. The usual statistical rate gives the expected
# score, and the range spans a logarithm to 1/rows.
_ROWS_POWER, _OTHER_ROWS_POWERS = 0.5, (0.0, 1.0)
_SIZE_POWERS = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0)
_LEVEL = 0.975  # the upper end of a 95% interval


@dataclass(frozen=True)
class Groups:
    """Groups of devices, as the curve sees them."""

    rows: Floats
    size: Floats  # Σ rows² / Σ rows over the devices

    @classmethod
    def of(cls, coalitions: NDArray[np.bool_], rows: Floats) -> Groups:
        totals = coalitions @ rows
        return cls(totals, coalitions @ rows**2 / totals)

    @classmethod
    def growing(cls, rows: Floats) -> Groups:
        """The first 1, 2, ... devices."""
        return cls(rows.cumsum(), (rows**2).cumsum() / rows.cumsum())

    def __getitem__(self, places: Any) -> Groups:
        return Groups(self.rows[places], self.size[places])


class _Fit:
    """Least squares at given powers, weighted by rows because small groups' scores vary the most."""

    def __init__(self, groups: Groups, scores: Floats, rows_power: float, size_power: float) -> None:
        from scipy.optimize import nnls

        self._powers, self._units = (rows_power, size_power), (groups.rows.max(), groups.size.max())
        # Sizes are followed as far again beyond those seen, so that like sizes lend no slope to noise.
        least, most = groups.size.min(), groups.size.max()
        self.sizes = least * least / most, most * most / least
        terms, weights = self._terms(groups), groups.rows / groups.rows.sum()
        self._centre, self._mean, roots = weights @ terms, weights @ scores, np.sqrt(weights)
        centred = (terms - self._centre) * (np.ptp(terms, axis=0) > 1e-9)
        self._slopes, self.scatter = nnls(centred * roots[:, None], (scores - self._mean) * roots)

    def __call__(self, groups: Groups) -> Floats:
        scores: Floats = self._mean + (self._terms(groups) - self._centre) @ self._slopes
        return scores

    def _terms(self, groups: Groups) -> Floats:
        from scipy.special import boxcox

        amounts = groups.rows, groups.size.clip(*self.sizes)
        parts = zip(amounts, self._units, self._powers, strict=True)
        return np.column_stack([boxcox(amount / unit, -power) for amount, unit, power in parts])


def _best_fit(groups: Groups, scores: Floats, rows_power: float = _ROWS_POWER) -> _Fit:
    return min((_Fit(groups, scores, rows_power, power) for power in _SIZE_POWERS), key=lambda f: f.scatter)


class Curve:
    """`coalitions` has a row for each score and a column for each member, who holds `rows`.

    `noise` is the variance that sampling the test rows left in each score.
    """

    def __init__(
        self, coalitions: NDArray[np.bool_], scores: Floats, rows: Floats, noise: Floats | float = 0
    ) -> None:
        self.groups, self.member_rows = Groups.of(coalitions, rows), rows
        self.expected = _best_fit(self.groups, scores)
        sampling = np.average(np.broadcast_to(noise, len(scores)), weights=self.groups.rows)
        self.scatter = float(np.sqrt(max(0, self.expected.scatter**2 - sampling)))
        self._shapes = [_best_fit(self.groups, scores, power) for power in _OTHER_ROWS_POWERS]
        # Coalitions share their members, so the members are the independent sample.
        self._jackknife = [_best_fit(self.groups[out], scores[out]) for out in ~coalitions.T if out.any()]
        self.whole = float(self.expected(Groups.growing(rows))[-1])  # all the members together
        self.rise = self.whole - float(self.expected(Groups(rows, rows)).mean())  # over the mean one alone

    def margins(self, groups: Groups) -> tuple[Floats, Floats]:
        """The range below and above: from the curve's shape, the choice of members, and a training's luck."""
        from scipy.special import stdtrit

        count, expected = len(self._jackknife), self.expected(groups)
        members = (count - 1) * np.var([fit(groups) for fit in self._jackknife], axis=0)
        # The scatter shrinks as the rows grow, but is not trusted to beyond the pilot.
        seen = self.groups.rows
        luck = self.scatter**2 * seen.mean() / np.minimum(groups.rows, seen.max())
        noise = stdtrit(count - 1, _LEVEL) * np.sqrt(members + luck)
        shifts = np.array([fit(groups) - expected for fit in self._shapes])
        return np.hypot(noise, shifts.min(0, initial=0)), np.hypot(noise, shifts.max(0, initial=0))
