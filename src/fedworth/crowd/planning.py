"""From a market to a plan: the rate to offer, who is admitted, and what it comes to."""

from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np
from numpy.typing import NDArray

from fedworth.clients import Client
from fedworth.crowd.domains import POSITIVE, RATE, TARGET, Floats
from fedworth.crowd.market import Market
from fedworth.crowd.offers import Offers
from fedworth.crowd.pilot import Forecast, Pilot
from fedworth.crowd.threshold import EPSILON, loosest_theta, whole_rounds
from fedworth.crowd.worth import DataWorth, Server, Worth
from fedworth.errors import FedworthError, whole_number


@dataclass(frozen=True)
class Step:
    """What it adds and costs to raise the rate until the next device is admitted."""

    devices: tuple[Client, ...]  # several, if they come in at the same rate
    rate: float
    worth: float  # added to that of the step before
    cost: float  # likewise; it includes the higher rewards of those already admitted
    score: float | None  # expected after the step, if there is a pilot


@dataclass(frozen=True, eq=False)
class Plan:
    """One rate for all. The arrays have an entry for each device of the market."""

    rate: float
    threshold: float  # the largest θ that would be admitted
    worst_theta: float  # among the admitted
    rounds: int | None  # equation 3 at `worst_theta`, rounded up; None without its constant
    total_cost: float  # the sum of the rewards
    utility: float  # the server's gain less `total_cost`
    budget: float | None
    min_devices: int
    constant: float | None  # of equation 3
    forecast: Forecast | None  # from a pilot
    market: Market = field(repr=False)
    offers: Offers = field(repr=False)
    thetas: Floats = field(repr=False)  # best replies
    joins: NDArray[np.bool_] = field(repr=False)  # would not lose by taking part
    admitted: NDArray[np.bool_] = field(repr=False)  # joins, and meets the threshold
    rewards: Floats = field(repr=False)  # 0 unless admitted
    profits: Floats = field(repr=False)  # reward less cost, 0 unless admitted

    @property
    def asked(self) -> dict[Client, float]:
        """Each admitted device's θ, as `train` takes them."""
        return {self.market.names[k]: float(self.thetas[k]) for k in np.flatnonzero(self.admitted).tolist()}

    def further(self, limit: int | None = None) -> list[Step]:
        """What each device that is left out would add and cost.

        Args:
            limit: The most steps to work out. Each takes a pass over the market.

        Returns:
            The steps, in the order in which a rising rate takes them.

        >>> [step.devices for step in plan(Market(1, [1, 2, 3], 0.5, "abc"), rate=2.5).further()]
        [('b',), ('c',)]
        """
        offers, steps, before = self.offers, [], self.rate
        for rate in np.unique(offers.entries[offers.entries > self.rate])[:limit].tolist():
            entering = sorted(offers.order[offers.admitted(before) : offers.admitted(rate)].tolist())
            added = offers.gain(rate) - offers.gain(before), offers.payment(rate) - offers.payment(before)
            forecast = _forecast(self.market, offers, rate)
            names = tuple(self.market.names[place] for place in entering)
            steps.append(Step(names, rate, *added, forecast.score if forecast else None))
            before = rate
        return steps

    @property
    def quoted_rate(self) -> str:
        """The rate in few digits, rounded so that it admits the same devices and keeps to the budget."""
        if float(typed := f"{self.rate:.12g}") == self.rate:
            return typed
        count = self.offers.admitted(self.rate)
        for digits in range(6, 17):
            for rounding in (ROUND_FLOOR, ROUND_CEILING):
                quote = float(Context(digits, rounding).create_decimal(repr(self.rate)))
                if self.offers.admitted(quote) == count and (
                    self.budget is None or self.offers.payment(quote) <= self.budget
                ):
                    return repr(quote).removesuffix(".0")
        return repr(self.rate)


def lowest_rate(market: Market, threshold: float, devices: int | None = None) -> float:
    """The lowest rate that buys θ ≤ `threshold` from that many devices, or from all of them."""
    count = len(market) if devices is None else _head_count(devices, market)
    return float(np.partition(market.rates_for(threshold), count - 1)[count - 1])


def plan(
    market: Market,
    rate: float | None = None,
    *,
    threshold: float = 1.0,
    min_devices: int | None = None,
    budget: float | None = None,
    max_rounds: int | None = None,
    server: DataWorth | Server | None = None,
    pilot: Pilot | None = None,
    epsilon: float = EPSILON,
    constant: float | None = None,
) -> Plan:
    """What comes of offering `rate`. Without one, the rate is the server's best.

    A device is admitted if it does not lose by joining and its best reply is at most `threshold`.

    Args:
        market: The devices.
        rate: The reward for a unit of 1 − θ.
        threshold: The largest θ to admit.
        min_devices: Admit at least this many.
        budget: The most that the rewards may sum to.
        max_rounds: Tightens the threshold through equation 3.
        server: An assumed worth of the model. The default is `DataWorth()`.
        pilot: A measured worth, in place of `server`. The plan then has a `forecast`.
        epsilon: The global accuracy of equation 3.
        constant: Equation 3's, from `Fit.constant` or `rounds_constant`. Without it there are no rounds.

    Returns:
        The rate, who is admitted, and what it comes to.

    >>> list(plan(Market(1, [1, 1.1, 9], 0.5, "abc")).asked)
    ['a', 'b']
    """
    worth = _worth(server, pilot)
    threshold = min(TARGET.number("The threshold", threshold), loosest_theta(max_rounds, epsilon, constant))
    wanted = 1 if min_devices is None else _head_count(min_devices, market)
    budget = None if budget is None else POSITIVE.number("The budget", budget)
    offers = Offers(market, worth, threshold)
    lowest = float(offers.entries[wanted - 1])
    terms = f" with θ ≤ {threshold:.4g}" if threshold < 1 else ""
    enough = f"{'the first device' if wanted == 1 else f'{wanted:,} devices'}{terms}"

    start = lowest if rate is None else RATE.number("The rate", rate)
    if start < lowest:
        who = f"Only {count:,}" if (count := offers.admitted(start)) else "Nobody"
        raise FedworthError(
            f"{who} would join{terms} at the rate {start:g}. "
            f"It takes {rounded_up(lowest)} to bring in {enough}."
        )
    if budget is not None and (least := offers.payment(start)) > budget:
        who = "Nobody" if wanted == 1 else "Too few"
        problem = f"{who} would join within the budget of {budget:g}: bringing in {enough} costs"
        if rate is not None:
            problem = f"The budget of {budget:g} is too small for the rate {rate:g}, which costs"
        raise FedworthError(f"{problem} {rounded_up(least)}.")
    chosen = offers.best_rate(start, budget) if rate is None else start
    utility = offers.utility(chosen)
    if utility < 0 and rate is None and min_devices is None:
        raise FedworthError(
            f"Nobody would join at a rate worth paying: {enough} costs {offers.payment(lowest):.4g}, and "
            f"no rate buys a model worth its price. {worth.advice(market)}"
        )

    thetas, admitted = market.replies(chosen), offers.device_rates <= chosen
    worst = float(thetas[admitted].max())
    return Plan(
        rate=chosen,
        threshold=threshold,
        worst_theta=worst,
        rounds=whole_rounds(worst, epsilon, constant),
        total_cost=offers.payment(chosen),
        utility=utility,
        budget=budget,
        min_devices=wanted,
        constant=constant,
        forecast=_forecast(market, offers, chosen),
        market=market,
        offers=offers,
        thetas=thetas,
        joins=market.entry_rates <= chosen,
        admitted=admitted,
        rewards=np.where(admitted, chosen * (1 - thetas), 0),
        profits=np.where(admitted, market.utilities(chosen), 0),
    )


def rounded_up(amount: float) -> str:
    """A least amount in six digits, which is still enough."""
    return f"{float(Context(6, ROUND_CEILING).create_decimal(repr(float(amount)))):#.6g}".removesuffix(".")


def _worth(server: DataWorth | Server | None, pilot: Pilot | None) -> Worth:
    if not isinstance(pilot, Pilot | None):
        raise FedworthError("`pilot` must be a Pilot(result, point_worth), which says what a point is worth.")
    if server and pilot:
        raise FedworthError("A pilot sets the model's worth. Give `pilot` or `server`, not both.")
    return pilot or server or DataWorth()


def _forecast(market: Market, offers: Offers, rate: float) -> Forecast | None:
    worth = offers.worth
    return worth.forecast(market, offers.device_rates <= rate) if isinstance(worth, Pilot) else None


def _head_count(devices: int, market: Market) -> int:
    if whole_number("The number of devices", devices, least=1) > len(market):
        raise FedworthError(f"{devices:,} devices are wanted, but the market has only {len(market):,}.")
    return devices
