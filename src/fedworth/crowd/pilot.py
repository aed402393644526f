"""A model's worth as a valued pilot measures it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedworth.clients import Client
from fedworth.crowd.curve import Curve, Groups
from fedworth.crowd.domains import POSITIVE, ROWS, Floats, plain_name
from fedworth.crowd.market import Market
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike
from fedworth.results import Result

POINT = 0.01  # of the metric
_FEWEST_SIZES = 3
_MOST_COALITIONS = 4000  # more would slow the fit and hardly move it
# From updates alone, a member seemed 1.4 to 3.3 times closer to the whole pilot than it was on retraining.
_UNDERSTATED = 3
_TRUE_GAMES, _SOLO_GAMES = (None, "retrain", "pooled"), ("replay", "blend")
_BEST_UTILITY = {"log-loss": 0.0, "squared-error": 0.0} | dict.fromkeys(
    ["accuracy", "balanced-accuracy", "macro-f1", "auroc", "r2", "dice", "iou"], 1.0
)


@dataclass(frozen=True)
class Forecast:
    """The score of a group of devices on the pilot's test set, in the metric's own units and sign."""

    metric: str
    score: float
    low: float
    high: float
    unit: str  # of the data: "rows" or "devices"
    data: float
    pilot_data: float
    extrapolations: tuple[str, ...]  # each way in which the group lies outside the pilot


class Pilot:
    """A worth that is measured: each point by which the score beats the pilot's baseline earns a fixed sum.

    Args:
        result: The valuation of a pilot federation of three or more members, or its file.
        point_worth: What 0.01 of the metric is worth, in the money of the devices' costs.
        rows: The rows that the pilot trained on, as {member: rows}, or as a total to share out by the
            server's weights. Needed if the market has rows, unless it lists the pilot's members.

    >>> import fedworth
    >>> result = fedworth.shapley(lambda members: 0.9 - 0.4 / np.sqrt(members.sum(1).clip(0.25)), 4)
    >>> round(Pilot(result, point_worth=5).forecast(Market(np.ones(16), 1, 0.5)).score, 6)
    0.8
    """

    def __init__(
        self,
        result: Result | PathLike,
        point_worth: float,
        rows: Mapping[Client, float] | float | None = None,
    ) -> None:
        self.point_worth = POSITIVE.number("The worth of a point", point_worth)
        with refusing("A pilot is the result of a valuation, or the path of its file", TypeError):
            self.result = result = result if isinstance(result, Result) else Result.load(result)
        self.metric = result.metric or "score"
        uses_solos = result.game in _SOLO_GAMES and bool(result.alone)
        self.may_understate = not (uses_solos or result.game in _TRUE_GAMES)  # what more data adds
        self._sign = 1 if result.higher_is_better else -1
        self._best = _BEST_UTILITY.get(self.metric, math.inf)
        if result.everyone <= result.nobody:
            raise FedworthError(
                f"The pilot gained nothing: its {self.metric} is {self._sign * result.everyone:z.4g} against "
                f"a baseline of {self._sign * result.nobody:z.4g}. Train it for longer, or with more data."
            )
        # A member with no weight never moved the model, so its data is in no coalition.
        sizes = result.sizes
        counted = [place for place, member in enumerate(result.members) if sizes.get(member.client, 1) > 0]
        members = [result.members[place].client for place in counted]
        self._names = [plain_name(member) for member in members]
        self._weights = np.array([sizes.get(member, 1.0) for member in members])
        self._coalitions, self._utilities = _scored(result, counted)
        if (found := len(set(self._coalitions.sum(1).tolist()))) < _FEWEST_SIZES:
            raise FedworthError(
                f"The pilot has too few coalition sizes to fit a curve: {found}, where it takes "
                f"{_FEWEST_SIZES}. Value a pilot of at least {_FEWEST_SIZES} members with the estimator auto."
            )
        self._rows = None if rows is None else self._given_rows(rows)
        self._curves: dict[bytes, Curve] = {}

    def forecast(self, market: Market, admitted: NDArray[np.bool_] | None = None) -> Forecast:
        """The score to expect from training as the pilot did, with other devices.

        Args:
            market: The devices.
            admitted: Which of them train. All of them by default.

        Returns:
            The expected score, its range, and how far it extrapolates.
        """
        curve, data = self.curve(market), market.data if admitted is None else market.data[admitted]
        group, unit = Groups.growing(data)[-1:], "devices" if market.rows is None else "rows"
        score, low, high = (float(each[0]) for each in self.scores(market, group))
        pilot_data, beyond = float(curve.member_rows.sum()), tuple(_extrapolations(curve, group, unit))
        return Forecast(self.metric, score, low, high, unit, float(group.rows[0]), pilot_data, beyond)

    def scores(self, market: Market, groups: Groups) -> tuple[Floats, Floats, Floats]:
        """Each group's expected score, and the low and high ends of its range."""
        curve = self.curve(market)
        expected, (below, above) = curve.expected(groups).clip(max=self._best), curve.margins(groups)
        if self.may_understate:
            steeper = (_UNDERSTATED - 1) * (expected - curve.whole)
            below, above = below - steeper.clip(max=0), above + steeper.clip(min=0)
        ends = self._sign * (expected - below), self._sign * (expected + above).clip(max=self._best)
        return self._sign * expected, np.minimum(*ends), np.maximum(*ends)

    def curve(self, market: Market) -> Curve:
        """The fit, in the market's unit of data."""
        rows = self._member_rows(market)
        if rows.tobytes() not in self._curves:
            sample, sizes = self.result.row_sample, self._coalitions.sum(axis=1)
            noise = np.array([sample.variance(size) for size in sizes]) if sample else 0
            curve = Curve(self._coalitions, self._utilities, rows, noise)
            if curve.rise <= max(curve.scatter, 1e-9 * abs(self._utilities).max()):
                raise FedworthError(
                    "The pilot's curve does not rise clear of its noise: its members together improve the "
                    f"{self.metric} by {curve.rise:z.4f} over one alone, and its coalitions scatter by "
                    f"{curve.scatter:.4f}. Try a pilot with solo runs, with more members, or with a "
                    "larger test set."
                )
            self._curves[rows.tobytes()] = curve
        return self._curves[rows.tobytes()]

    def levels(self, market: Market, order: NDArray[np.intp]) -> Floats:
        expected = self.curve(market).expected(Groups.growing(market.data[order]))
        gains: Floats = expected.clip(self.result.nobody, self._best) - self.result.nobody
        return gains * self.point_worth / POINT

    def quality(self, theta: Any) -> Any:
        """By equation 3, a looser θ takes more rounds to the same model."""
        return np.ones_like(theta)

    def marginal_quality(self, theta: Any) -> Any:
        return np.zeros_like(theta)

    def advice(self, market: Market) -> str:
        return (
            f"A point, which is {POINT} of the {self.metric}, is worth {self.point_worth:g}. "
            "Check that this is in the money of the devices' costs."
        )

    def _given_rows(self, rows: Mapping[Client, float] | float) -> Floats:
        if not isinstance(rows, Mapping):
            shared: Floats = ROWS.number("The pilot's rows", rows) * self._weights / self._weights.sum()
            return shared
        named = {plain_name(member): count for member, count in rows.items()}
        for name in self._names:
            if name not in named:
                raise FedworthError(f"The pilot's rows leave out its member {name!r}.")
        return np.array([ROWS.number(f"The rows of {name!r}", named[name]) for name in self._names])

    def _member_rows(self, market: Market) -> Floats:
        """The server's weights may be rows, steps or shares, so they are never just taken for rows."""
        if market.rows is None:
            if self._rows is not None:
                raise FedworthError("The pilot's rows are given, but not the devices'. Add a `rows` column.")
            return np.ones(len(self._names))
        if self._rows is not None:
            return self._rows
        listed = np.array([market.rows_by_name.get(name, math.nan) for name in self._names])
        known, are_counts = ~np.isnan(listed), self._weights.max() > 1
        if not are_counts and known.all():
            return listed
        if are_counts and known.any() and np.array_equal(listed[known], self._weights[known]):
            return self._weights
        total = f"{self._weights.sum():.0f}"
        raise FedworthError(
            "The devices have rows, and the pilot's are not known: a result holds only the server's weights, "
            "which the table of devices does not show to be rows. Give the pilot's total, or each member's "
            "rows, with --pilot-rows (`rows` in Python)."
            + (f" If the weights are rows, the total is {total}." if are_counts else "")
        )


def _scored(result: Result, members: list[int]) -> tuple[NDArray[np.bool_], Floats]:
    """The scored coalitions of `members`, without the empty one, whose score is on no curve."""
    width = -(-len(result.members) // 8)
    with refusing("The pilot's coalitions are damaged", ValueError, OverflowError):
        keys = sorted(result.utilities, key=lambda key: (int(key, 16).bit_count(), int(key, 16)))
        if len(keys) > _MOST_COALITIONS:
            keys = [keys[place] for place in np.linspace(0, len(keys) - 1, _MOST_COALITIONS, dtype=int)]
        packed = np.frombuffer(b"".join(int(key, 16).to_bytes(width, "little") for key in keys), np.uint8)
    coalitions = np.unpackbits(packed.reshape(-1, width), axis=1, bitorder="little")[:, members].astype(bool)
    filled = coalitions.any(axis=1)
    return coalitions[filled], np.array([result.utilities[key] for key in keys])[filled]


def _extrapolations(curve: Curve, group: Groups, unit: str) -> list[str]:
    rows, size, members, found = group.rows[0], group.size[0], curve.member_rows, []
    slack = 1 + 1e-9
    if rows > members.sum() * slack:
        found.append(
            f"{rows:,.0f} {unit} are {rows / members.sum():.3g} times the pilot's {members.sum():,.0f}."
        )
    if not members.min() / slack <= size <= members.max() * slack:
        smallest, largest = curve.expected.sizes
        found.append(
            f"A typical row is on a device of {size:,.0f} rows, and the pilot's members held "
            f"{members.min():,.0f} to {members.max():,.0f}."
            + ("" if smallest <= size <= largest else " The range does not cover what that changes.")
        )
    return found
