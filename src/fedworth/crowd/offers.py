"""What the server gains from a reward rate, and the search for the best one."""

import heapq
import math
from bisect import bisect_right
from typing import Any

import numpy as np

from fedworth.crowd.domains import Floats
from fedworth.crowd.market import Market, efforts
from fedworth.crowd.worth import Worth

_TOLERANCE = 1e-12  # of the larger of gain and payment


class Offers:
    """The outcome of every rate. Devices stand in the order in which a rising rate admits them."""

    def __init__(self, market: Market, worth: Worth, threshold: float) -> None:
        self.worth, self.device_rates = worth, market.rates_for(threshold)
        self.order = order = self.device_rates.argsort()
        self.entries = self.device_rates[order]
        self._levels = np.append(0, worth.levels(market, order))  # by the number admitted
        self._communication, self._computation = market.communication[order], market.computation[order]
        self._works: dict[tuple[float, int], float] = {}

    def admitted(self, rate: float) -> int:
        return int(self.entries.searchsorted(rate, "right"))

    def payment(self, rate: float) -> float:
        return rate * self._work(rate, self.admitted(rate))

    def utility(self, rate: float) -> float:
        return self.gain(rate) - self.payment(rate)

    def gain(self, rate: float) -> float:
        """What the model is worth. With nobody admitted there is none."""
        if not (count := self.admitted(rate)):
            return 0.0
        least = efforts(self._incentives(rate, slice(count)).min(keepdims=True))[0]
        return float(self._levels[count] * self.worth.quality(1 / (1 + least)))

    def highest_within(self, budget: float, low: float, high: float) -> float:
        """The highest rate from `low` to `high` whose payment, which only rises, is within the budget."""
        high = min(high, low * (budget / self.payment(low)))
        if self.payment(high) <= budget:
            return high
        # Positive floats are ordered as their bits are, so this bisection ends on the last digit.
        bits = range(*np.array([low, high]).view(np.int64).tolist())
        place = bisect_right(
            bits, budget, key=lambda each: self.payment(float(np.int64(each).view(np.float64)))
        )
        return float(np.int64(bits[place - 1]).view(np.float64))

    def best_rate(self, low: float, budget: float | None = None) -> float:
        """The best rate from `low` up, by branch and bound: the utility jumps at every entry."""
        best, most = low, self.utility(low)
        # Past this rate, paying only the devices admitted at `low` outweighs any gain.
        top = float(self._levels.max())
        high = max(low, low * (top * max(float(self.worth.quality(0.0)), 0) - most) / self.payment(low))
        if budget is not None:
            high = self.highest_within(budget, low, high)
        entry_effort = efforts(self._incentives(self.entries, slice(None)))
        entry_work = np.concatenate([[0], np.cumsum(entry_effort / (1 + entry_effort))])
        spans = [(-math.inf, low, high)]
        while spans:
            promise, low, high = heapq.heappop(spans)
            margin = _TOLERANCE * (abs(most) + top)
            if -promise <= most + margin:
                break
            ceiling, rate = self._ceiling(low, high, entry_work)
            if ceiling > most and (utility := self.utility(rate)) > most:
                best, most = rate, utility
            if ceiling > most + margin and low < (middle := math.sqrt(low * high)) < high:
                heapq.heappush(spans, (-ceiling, low, middle))
                heapq.heappush(spans, (-ceiling, middle, high))
        return best

    def _ceiling(self, low: float, high: float, entry_work: Floats) -> tuple[float, float]:
        """A bound on the utility from `low` to `high`, and the rate at which the bound peaks.

        Each device's work 1 − θ is concave in the rate. Between two entries the level is fixed, so the
        gain lies below a tangent and the total work above a chord, which leaves a parabola.
        """
        first, last = self.admitted(low), self.admitted(high)
        starts = np.append(low, self.entries[first:last])
        ends = np.append(np.nextafter(starts[1:], 0), high)
        middles = (starts + ends) / 2

        # Any admitted device bounds the gain. The one that is worst in the middle bounds it closely.
        incentives = self._incentives((low + high) / 2, slice(last))
        candidates = np.append(incentives[:first].argmin(), np.arange(first, last))
        is_record = incentives[candidates] == np.minimum.accumulate(incentives[candidates])
        worst = np.maximum.accumulate(is_record * candidates)
        effort = efforts(self._incentives(middles, worst))
        theta = 1 / (1 + effort)
        levels = self._levels[first : last + 1]
        rise = levels * self.worth.marginal_quality(theta) * theta / (effort * self._computation[worst])

        work = self._work(low, first)
        slope = max((self._work(high, first) - work) / (high - low), 1e-100) if low < high else 1e-100
        base = work + entry_work[first : last + 1] - entry_work[first]
        rates = np.clip((rise - base) / (2 * slope) + low / 2, starts, ends)
        gains = levels * self.worth.quality(theta) + rise * (rates - middles)
        bounds = gains - rates * (base + slope * (rates - low))
        peak = np.where(starts <= ends, bounds, -np.inf).argmax()  # tied entries leave empty stretches
        return float(bounds[peak]), float(rates[peak])

    def _incentives(self, rate: float | Floats, devices: Any) -> Floats:
        incentives: Floats = (rate + self._communication[devices]) / self._computation[devices]
        return incentives

    def _work(self, rate: float, count: int) -> float:
        """Σ(1 − θ) over the first `count` devices."""
        if (rate, count) not in self._works:
            effort = efforts(self._incentives(rate, slice(count)))
            self._works[rate, count] = float((effort / (1 + effort)).sum())
        return self._works[rate, count]
