"""What a model is worth to the server, where no pilot has measured it."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedworth.crowd.domains import NOT_NEGATIVE, OFFSET, POSITIVE, Floats, check
from fedworth.crowd.market import Market


class Worth(Protocol):
    """A model is worth a level, which depends on who trains it, times a quality, which depends on θ."""

    def levels(self, market: Market, order: NDArray[np.intp]) -> Floats:
        """The level, in money and not negative, with the first 1, 2, ... devices of `order`."""

    def quality(self, theta: Any) -> Any:
        """At the worst admitted θ. It must be concave, and must not rise with θ."""

    def marginal_quality(self, theta: Any) -> Any:
        """How fast the quality rises as θ falls."""

    def advice(self, market: Market) -> str:
        """What to check when no offer is worth its price."""


@dataclass(frozen=True)
class _Assumed:
    """The quality is 1 − 10^−(a·δ·(1 − θ) + b), with the defaults of Pandey et al. 2020."""

    beta: float | None = None
    delta: float = 10.0
    a: float = 0.3
    b: float = 0.0

    def __post_init__(self) -> None:
        if self.beta is not None:
            check(beta=(self.beta, POSITIVE))
        check(delta=(self.delta, POSITIVE), a=(self.a, NOT_NEGATIVE), b=(self.b, OFFSET))

    def full_worth(self, market: Market) -> float:
        """β, or else the least at which the last of many devices like the median one pays for itself."""
        return self.beta or 2 * len(market) * market.median_price

    def quality(self, theta: Any) -> Any:
        return -np.expm1(-math.log(10) * (self.a * self.delta * (1 - theta) + self.b))

    def marginal_quality(self, theta: Any) -> Any:
        steepness = self.a * self.delta
        return math.log(10) * steepness * 10.0 ** -(steepness * (1 - theta) + self.b)

    def advice(self, market: Market) -> str:
        return (
            f"`beta` is {self.full_worth(market):.6g}. Set it to what a perfect model from all the devices "
            "is worth, in the money of their costs."
        )


@dataclass(frozen=True)
class DataWorth(_Assumed):
    """The default worth: β·√(the admitted share of the market's data)·(1 − 10^−(a·δ·(1 − θ) + b)).

    Args:
        beta: What a perfect model from every device is worth, in the money of the costs. Without it,
            twice the price of the whole market, with each device at the median price.
        delta, a, b: How the worth depends on the worst admitted θ.

    >>> DataWorth(beta=100).levels(Market(1, 1, 0.5, rows=[10, 30]), np.arange(2)).tolist()
    [50.0, 100.0]
    """

    def levels(self, market: Market, order: NDArray[np.intp]) -> Floats:
        data = market.data[order].cumsum()
        levels: Floats = self.full_worth(market) * np.sqrt(data / data[-1])
        return levels


@dataclass(frozen=True)
class Server(_Assumed):
    """The worth of Pandey et al. 2020: β·(1 − 10^−(a·δ·(1 − θ) + b)), however few devices train.

    Args:
        beta: What a perfect model is worth, in the money of the costs.
        delta, a, b: How the worth depends on the worst admitted θ.

    >>> round(float(Server(beta=100).gain(1 / 3)), 6)
    99.0
    """

    beta: float = 10.0

    def levels(self, market: Market, order: NDArray[np.intp]) -> Floats:
        return np.full(len(order), self.full_worth(market))

    def gain(self, theta: Any) -> Any:
        return self.beta * self.quality(theta)
