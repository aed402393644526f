"""A result's values again: from the utilities that it holds, or from new scores of its coalitions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedworth.errors import FedworthError, choose, refusing
from fedworth.estimators.base import Estimator
from fedworth.estimators.game import Coalitions, Floats, Game
from fedworth.estimators.sampled_rows import OnSampledRows
from fedworth.estimators.solve import ESTIMATORS, Plan
from fedworth.estimators.surrogate import Surrogate
from fedworth.estimators.utility_cache import UtilityCache, coalition_keys, coalition_name
from fedworth.policy.terms import DEFAULT_PRECISION
from fedworth.results import Provenance, Result

Scores = Mapping[str, Floats]  # a game's row for each coalition, under its name in a result
# How far the surrogate's sample grows can turn on the last bits of its noise, in which machines differ.
_ROUNDINGS = (1e-9, -1e-9, 1e-6, -1e-6)


def saved_coalitions(result: Result) -> Coalitions:
    """[coalitions, members], in the order of `result.utilities`."""
    n = len(result.members)
    with refusing("The result lists a coalition that its members cannot form", ValueError, OverflowError):
        packed = b"".join(int(name, 16).to_bytes(n // 8 + 1, "little") for name in result.utilities)
        bits = np.unpackbits(
            np.frombuffer(packed, np.uint8).reshape(-1, n // 8 + 1), axis=1, bitorder="little"
        )
        if bits[:, n:].any():
            raise ValueError(f"there are {n}")
    return bits[:, :n].astype(bool)


def on_saved_rows(result: Result, game: Game) -> Game:
    """The game, with each coalition on the test rows that it had in the result."""
    return OnSampledRows(game, result.seed, result.row_sample) if result.row_sample else game


def recompute(result: Result) -> Result:
    """What the result's estimator and seed make of its utilities, without the test set's margins."""
    return _rerun(result)[1]


def original_plan(result: Result) -> Plan:
    """The one under which the seed draws exactly the result's coalitions."""
    return _rerun(result)[0]


def rescored(result: Result, plan: Plan, game: Game) -> tuple[dict[str, Floats], tuple[str, ...]]:
    """The game's scores of the result's coalitions, and the names of those that were not finite.

    They are asked for in the batches that the valuation used, since a scorer's shortcut depends on those.
    """
    cache = UtilityCache(_Saved(result, game))
    plan.estimate(_estimator(result), cache)
    cache.disk.discard()
    rows = cache(saved_coalitions(result))[:, 1:]
    return dict(zip(result.utilities, rows, strict=True)), tuple(map(coalition_name, cache.non_finite))


def revalued(result: Result, plan: Plan, scores: Scores, like: Game) -> Result:
    """What the result would be if its sample of coalitions had these scores, in the columns of `like`."""
    estimator, game = _estimator(result), _Table(result, scores, like)
    coalitions, cache, n = saved_coalitions(result), UtilityCache(game), len(result.members)
    if isinstance(estimator, Surrogate) and len(coalitions) < 1 << n:
        sizes = coalitions.sum(axis=1)
        found = estimator.fit([coalitions[sizes == size] for size in range(1, n)], cache)
    else:
        found = plan.estimate(estimator, UtilityCache(_Saved(result, game)))
        found = replace(found, values=found.values[:, 1:])
    return plan.report(game, estimator, cache, found)


def _estimator(result: Result) -> Estimator:
    with refusing(f"The result's settings are not those of {result.estimator}", TypeError):
        return choose("estimator", result.estimator, ESTIMATORS).from_settings(result.settings)


def _rerun(result: Result) -> tuple[Plan, Result]:
    """The plan under which the seed draws exactly the result's coalitions, and what it gives."""
    estimator, precisions = _estimator(result), [result.precision]
    if isinstance(estimator, Surrogate) and (result.precision or not result.budget):
        precisions += [(result.precision or DEFAULT_PRECISION) * (1 + slip) for slip in _ROUNDINGS]
    problem = ""
    for precision in precisions:
        plan = Plan(len(result.members), estimator, result.budget, result.seed, precision)
        try:
            again = plan.solve(_Saved(result))
        except _NotSavedError:
            problem = problem or "it lacks the utility of a coalition that its estimator draws"
            continue
        if again.utilities.keys() == result.utilities.keys():
            return plan, again
        problem = problem or "it holds coalitions that its estimator does not draw"
    raise FedworthError(f"The result was altered: {problem} from the seed {result.seed}.")


class _NotSavedError(Exception):
    pass


def _names(coalitions: Coalitions) -> list[str]:
    return list(map(coalition_name, coalition_keys(coalitions)))


class _Saved(Game):
    """The saved utility, and then the columns of `game`. An estimator steers by the first column alone."""

    def __init__(self, result: Result, game: Game | None = None) -> None:
        self.clients, self._result, self._game = tuple(result.values), result, game
        self.provenance = Provenance(row_sample=result.row_sample)
        if game:
            self.batch, self.bulk, self.tolerates_non_finite = (
                game.batch,
                game.bulk,
                game.tolerates_non_finite,
            )

    def scores(self, coalitions: Coalitions) -> Floats:
        saved = np.array([[self._result.utilities.get(name, np.nan)] for name in _names(coalitions)])
        if self._game:  # which may be asked ahead for coalitions that are never used
            return np.hstack([saved, self._game.scores(coalitions)])
        if np.isnan(saved).any():
            raise _NotSavedError
        return saved

    def identity(self) -> str | None:
        identity = self._game.identity() if self._game else None
        return identity and f"{identity} beside {self._result.sha256}"


class _Table(Game):
    def __init__(self, result: Result, scores: Scores, like: Game) -> None:
        self.provenance = Provenance(row_sample=result.row_sample)
        self._scores, self.clients, self.folds = scores, like.clients, like.folds
        self.classes, self.sites, self.rounds = like.classes, like.sites, like.rounds

    def scores(self, coalitions: Coalitions) -> Floats:
        return np.array([self._scores[name] for name in _names(coalitions)])
