"""From a game and an estimator to a result."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedworth.errors import FedworthError, choose, whole_number
from fedworth.estimators.base import Estimator, Random, ShapleyEstimate, pot_noise
from fedworth.estimators.cluster import on_cluster
from fedworth.estimators.exact import Exact, LeaveOneOut
from fedworth.estimators.game import Floats, FunctionGame, Game, Utility
from fedworth.estimators.group_testing import GroupTesting
from fedworth.estimators.permutations import AdjustedTmc, Tmc
from fedworth.estimators.sampled_rows import SampledRows, piloted, row_margin
from fedworth.estimators.surrogate import Surrogate
from fedworth.estimators.utility_cache import UtilityCache, coalition_name
from fedworth.results import Estimate, Member, Result

ESTIMATORS: dict[str, Estimator] = {
    estimator.name: estimator
    for estimator in (
        Exact(),
        SampledRows(),
        Surrogate(),
        Tmc(),
        AdjustedTmc(),
        GroupTesting(),
        LeaveOneOut(),
    )
}
# Without a budget, `auto` is exact up to the first size, and up to the second if the game is cheap.
_ALWAYS_EXACT, _EXACT_IF_CHEAP, _CHEAP = 6, 12, 2e13
# Between those sizes, it samples the test rows of a game that is costlier and has enough of them.
_WORTH_SAMPLING, _LEAST_SAMPLED_ROWS = 2e11, 1000


def shapley(
    utility: Utility | Game,
    n: int | None = None,
    estimator: str | Estimator = "auto",
    budget: int | None = None,
    seed: int = 0,
    precision: float | None = None,
    cluster: str | bool | None = None,
) -> Result:
    """The Shapley values of any cooperative game.

    Args:
        utility: A `Game`, or a function from a bool array [coalitions, n] to floats [coalitions].
        n: The number of a function's clients, which are named 0 to n − 1.
        estimator: Which coalitions are scored.
        budget: The most distinct coalitions to use.
        seed: Fixes the sample of coalitions.
        precision: The most of a pot that sampling noise may move.
        cluster: The address of a Ray cluster to score on, or True for the current one.

    Returns:
        The values, their intervals and how they were made.

    Example:
        >>> gloves = shapley(lambda s: s[:, 0] & s[:, 1:].any(axis=1), n=3)
        >>> [round(value, 3) for value in gloves.values.values()]
        [0.667, 0.167, 0.167]
    """
    if not isinstance(utility, Game):
        if not callable(utility):
            raise FedworthError(
                f"The utility must be a function or a Game, not this {type(utility).__name__}."
            )
        n = whole_number("The number of clients", n, least=1)
        return Plan(n, estimator, budget, seed, precision).solve(FunctionGame(utility, n), cluster)
    if n not in (None, len(utility.clients)):
        raise FedworthError(f"The game has {len(utility.clients)} clients, not {n!r}.")
    return Plan(len(utility.clients), estimator, budget, seed, precision).solve(utility, cluster)


def agreed_estimator(choice: str | Estimator, settings: Mapping[str, Any]) -> str | Estimator:
    """The estimator that is named, with a policy's `settings`."""
    if not settings or isinstance(choice, Estimator):
        return choice
    return choose("estimator with settings", choice, {"tmc": Tmc, "adjusted-tmc": AdjustedTmc})(**settings)


class Plan:
    """How to value n clients, checked before any time is spent on a game."""

    def __init__(
        self, n: int, estimator: str | Estimator, budget: int | None, seed: int, precision: float | None
    ) -> None:
        options: dict[str, Estimator | None] = {"auto": None, **ESTIMATORS}
        self._estimator = (
            estimator if isinstance(estimator, Estimator) else choose("estimator", estimator, options)
        )
        self.budget = None if budget is None else whole_number("The budget", budget, least=1)
        self.seed = whole_number("The seed", seed, least=0)
        if self.seed >= 2**63:
            raise FedworthError(f"The seed must be below 2^63, not {seed}.")
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise FedworthError(f"The precision is a part of a pot, such as 0.01 for 1%, not {precision!r}.")
        self.precision = None if precision is None else float(precision)

        method = self._estimator or Surrogate()
        if n > method.most_clients:
            cure = " Use the estimator surrogate." * (n <= Surrogate.most_clients)
            raise FedworthError(
                f"Too many clients for {method.name} values: there are {n:,}, and the limit is "
                f"{method.most_clients:,}.{cure}"
            )
        if self.budget is not None and self.budget < method.least_budget(n):
            raise FedworthError(
                f"The estimator {method.name} needs a budget of {method.least_budget(n)} coalitions or more "
                f"for {n} clients, and it is {self.budget}."
            )
        if precision and not method.takes_precision:
            raise FedworthError(
                f"The estimator {method.name} does not work to a precision. Use auto or surrogate."
            )

    def solve(self, game: Game, cluster: str | bool | None = None) -> Result:
        estimator = self._estimator or automatic(game, self.budget, self.precision)
        if isinstance(estimator, SampledRows):
            game = piloted(game, self.seed, self.precision)
        with on_cluster(game, cluster) if cluster else nullcontext() as scorer:
            cache = UtilityCache(game, scorer)
            found = self.estimate(estimator, cache)
        cache.disk.discard()
        return self.report(game, estimator, cache, found)

    def estimate(self, estimator: Estimator, cache: UtilityCache) -> ShapleyEstimate:
        """Draw from the seed. If that is cut short, the scores so far stay on the disk."""
        try:
            return estimator.estimate(
                cache, Random(np.random.MT19937(self.seed)), self.budget, self.precision
            )
        except BaseException:
            cache.disk.save()
            raise

    def report(self, game: Game, estimator: Estimator, cache: UtilityCache, found: ShapleyEstimate) -> Result:
        gained = bool(cache.everyone[0] > cache.nobody[0] and found.values[:, 0].sum() > 0)
        margins = np.zeros(cache.n) if found.margins is None else found.margins
        if sample := game.provenance.row_sample:
            margins = np.full(cache.n, row_margin(sample))
        notes = (*game.provenance.notes, *filter(None, [found.shortfall]))
        return Result(
            **game.provenance.model_dump(exclude={"notes"}),
            notes=notes,
            estimator=estimator.name,
            settings=asdict(estimator),
            budget=self.budget,
            precision=self.precision,
            seed=self.seed,
            evaluations=cache.evaluations,
            permutations=found.permutations,
            converged=not found.shortfall,
            pot_noise=pot_noise(found.values[:, 0], margins) if gained else None,
            nobody=cache.nobody[0],
            everyone=cache.everyone[0],
            members=_members(game, found, margins, gained),
            utilities=cache.utilities(),
            non_finite=tuple(map(coalition_name, cache.non_finite)),
        )


def automatic(game: Game, budget: int | None, precision: float | None) -> Estimator:
    """The estimator that `auto` stands for."""
    n = len(game.clients)
    if is_chosen_by_cost(game, budget):
        cost = 2**n * game.cost
        # A scorer that shares work between coalitions is quick on all rows.
        if (
            cost > (_WORTH_SAMPLING if game.divisible else _CHEAP)
            and game.sample_rows() >= _LEAST_SAMPLED_ROWS
        ):
            return SampledRows()
        affordable = cost <= _CHEAP
    elif budget is None:
        affordable = n <= _ALWAYS_EXACT
    else:
        affordable = n <= Exact.most_clients and budget >= 2**n and (not precision or n <= _EXACT_IF_CHEAP)
    return Exact() if affordable else Surrogate()


def is_chosen_by_cost(game: Game, budget: int | None) -> bool:
    return budget is None and _ALWAYS_EXACT < len(game.clients) <= _EXACT_IF_CHEAP


def _members(game: Game, found: ShapleyEstimate, margins: Floats, gained: bool) -> tuple[Member, ...]:
    whole, folds, by_class, by_site, by_round = np.split(
        found.values, np.cumsum([1, game.folds, len(game.classes), len(game.sites)]), axis=1
    )
    values, total = whole[:, 0], whole.sum()
    test_margins = _jackknife(folds)
    shares: list[Estimate | None] = [None] * len(values)
    if gained:
        # To first order, a share moves as its value less its part of the total.
        moves = _jackknife(folds - whole / total * folds.sum(axis=0))
        parts = np.array([values, margins, moves]).T / total
        shares = [
            Estimate(value=value, sampling=sampling, test_set=test_set) for value, sampling, test_set in parts
        ]
    return tuple(
        Member(
            client=client,
            value=values[i],
            sampling=margins[i],
            test_set=test_margins[i],
            share=shares[i],
            by_class=dict(zip(game.classes, by_class[i], strict=True)),
            by_site=dict(zip(game.sites, by_site[i], strict=True)),
            by_round=dict(zip(game.rounds, by_round[i], strict=True)),
        )
        for i, client in enumerate(game.clients)
    )


def _jackknife(without_each_fold: Floats) -> Floats:
    """Half the 95% interval, by the delete-a-group jackknife."""
    n, folds = without_each_fold.shape
    if not folds:
        return np.zeros(n)
    margins: Floats = stdtrit(folds - 1, 0.975) * np.sqrt((folds - 1) * without_each_fold.var(axis=1))
    return margins
