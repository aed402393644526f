"""Devices, and how each answers a reward rate (Pandey et al. 2020, arXiv 1911.01046).

A device that reaches θ is paid r·(1 − θ) and spends (1 + θ)·(communication + computation·ln(1/θ)),
where communication = weight·time and computation = (1 − weight)·cost.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedworth.clients import Client
from fedworth.crowd.domains import (
    DEVICE_ALIASES,
    FRACTION,
    POSITIVE,
    RATE,
    ROWS,
    ROWS_ALIASES,
    TARGET,
    UP_TO_ONE,
    Floats,
    device_names,
    plain_name,
    row_counts,
)
from fedworth.errors import FedworthError, refusing
from fedworth.sheets import read_sheet

_COLUMNS = {"time": POSITIVE, "cost": POSITIVE, "weight": FRACTION}
_ALIASES = {
    **DEVICE_ALIASES,
    **ROWS_ALIASES,
    "time": ["T", "T_k", "communication time", "comm time"],
    "cost": [
        "gamma",
        "gamma_k",
        "\N{GREEK SMALL LETTER GAMMA}",
        "computing cost",
        "compute cost",
        "computation cost",
    ],
    "weight": ["nu", "nu_k", "\N{GREEK SMALL LETTER NU}"],
}
# Lifts a break-even rate clear of rounding, so that offering it never leaves a device short.
_MARGIN = 1 + 1e-12
_BLOCK = 8192  # devices whose arithmetic stays in the cache


class Market:
    """Each device's communication `time`, its computing `cost`, and the `weight` it puts on the first.

    `rows` is the training data that each holds. Without it, every device counts as much as any other.
    """

    def __init__(
        self,
        time: ArrayLike,
        cost: ArrayLike,
        weight: ArrayLike,
        names: Sequence[Client] | None = None,
        rows: ArrayLike | None = None,
    ) -> None:
        given = zip(_COLUMNS.items(), (time, cost, weight), strict=True)
        columns = [np.atleast_1d(domain.array(f"`{name}`", column)) for (name, domain), column in given]
        columns.append(ROWS.array("`rows`", 1 if rows is None else rows))
        with refusing("`time`, `cost`, `weight` and any `rows` need one entry for each device", ValueError):
            times, costs, weights, data = np.broadcast_arrays(*columns)
        if times.ndim != 1 or not len(times):
            raise FedworthError("`time`, `cost` and `weight` must be flat lists of at least one device.")
        self.names: Sequence[Client] = range(len(times)) if names is None else list(names)
        if names is not None and not len(times) == len(self.names) == len(set(self.names)):
            raise FedworthError(f"`names` must be {len(times):,} different names, one for each device.")
        self.communication: Floats = weights * times
        self.computation: Floats = (1 - weights) * costs
        self.data: Floats = data  # rows, or else 1 for each device
        self.rows = None if rows is None else self.data

    def __len__(self) -> int:
        return len(self.names)

    def costs(self, theta: ArrayLike) -> Floats:
        """What reaching θ costs each device."""
        thetas = UP_TO_ONE.array("`theta`", theta)
        return (1 + thetas) * (self.communication - self.computation * np.log(thetas))

    def replies(self, rate: float) -> Floats:
        """The θ that serves each device best at this rate, should it join."""
        return 1 / (1 + self._efforts(rate))

    def utilities(self, rate: float) -> Floats:
        """Reward less cost at the best reply. A device joins if this is not negative."""
        effort = self._efforts(rate)
        return (rate * effort - self._scaled_costs(effort)) / (1 + effort)

    @cached_property
    def entry_rates(self) -> Floats:
        """The lowest rate at which each device joins."""
        # Breaking even at the best reply θ = e^−s comes down to sinh s − s = ratio.
        ratio = np.maximum(self.communication / self.computation, 1e-18)
        s = np.cbrt(6 * ratio)
        s = np.minimum(s, np.arcsinh(ratio + s))
        for _ in range(4):  # Newton's method. Below 0.01, the start is closer than rounding would leave it.
            s -= (s > 0.01) * (np.sinh(s) - s - ratio) / (2 * np.sinh(s / 2) ** 2)
        effort: Floats = np.expm1(s)
        return self._scaled_costs(effort) / effort * _MARGIN

    @cached_property
    def median_price(self) -> float:
        """What the median device is paid at the lowest rate at which it joins."""
        effort = efforts((self.entry_rates + self.communication) / self.computation)
        return float(np.median(self.entry_rates * effort / (1 + effort)))

    @cached_property
    def rows_by_name(self) -> dict[str, float]:
        return dict(zip(map(plain_name, self.names), self.data.tolist(), strict=True))

    def rates_for(self, theta: float) -> Floats:
        """The lowest rate at which each device joins and replies with `theta` or better."""
        theta = TARGET.number("The threshold", theta)
        replying = self.computation * (1 + 1 / theta + np.log(theta)) - self.communication
        rates: Floats = np.maximum(replying * _MARGIN, self.entry_rates)
        return rates

    def _efforts(self, rate: float) -> Floats:
        rate = RATE.number("The rate", rate)
        return efforts((rate + self.communication) / self.computation)

    def _scaled_costs(self, effort: Floats) -> Floats:
        """Cost over θ, in a form that keeps its digits where θ is near 1."""
        return (2 + effort) * (self.communication + self.computation * np.log1p(effort))


def efforts(incentive: Floats) -> Floats:
    """The best reply as the effort t = 1/θ − 1, for `incentive` = (r + communication) / computation.

    It solves 1/θ + ln θ = incentive − 1 directly, since Lambert's W₋₁ underflows at high rates.
    """
    if len(incentive) > _BLOCK:
        return np.concatenate([efforts(incentive[k : k + _BLOCK]) for k in range(0, len(incentive), _BLOCK)])
    excess = np.maximum(incentive - 2, 1e-300)
    t: Floats = excess + np.log1p(excess + np.sqrt(2 * excess))
    for _ in range(3):  # Newton's method, from within 4%
        t -= (t - np.log1p(t) - excess) * (1 + 1 / t)
    return t


def read_market(path: str | Path) -> Market:
    """A CSV file or spreadsheet of `time`, `cost`, `weight` and, if wanted, `device` and `rows`."""
    sheet = read_sheet(path, list(_COLUMNS), _ALIASES)
    time, cost, weight = (domain.column(sheet, name) for name, domain in _COLUMNS.items())
    return Market(time, cost, weight, device_names(sheet), row_counts(sheet) if "rows" in sheet else None)
