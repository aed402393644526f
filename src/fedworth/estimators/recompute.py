"""Values again, from nothing but the utilities that a result holds."""

import numpy as np

from fedworth.errors import FedworthError, choose, refusing
from fedworth.estimators.game import Coalitions, Floats, Game
from fedworth.estimators.solve import ESTIMATORS, Plan
from fedworth.estimators.surrogate import Surrogate, fit
from fedworth.estimators.utility_cache import UtilityCache, coalition_keys, coalition_name
from fedworth.results import Result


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


def recompute(result: Result) -> Result:
    """What the result's estimator makes of its utilities. The test set's margins cannot be had this way."""
    game, n = _Saved(result), len(result.members)
    with refusing(f"The result's settings are not those of {result.estimator}", TypeError):
        estimator = choose("estimator", result.estimator, ESTIMATORS).from_settings(result.settings)
    plan = Plan(n, estimator, result.budget, result.seed, result.precision)
    if not isinstance(estimator, Surrogate):
        return plan.solve(game)
    if len(result.utilities) == 1 << n:  # the sample grew to every coalition
        return Plan(n, "exact", None, 0, None).solve(game)
    # How far the sample grew turned on rounding, so the sample is taken as it stands.
    coalitions, cache = saved_coalitions(result), UtilityCache(game)
    sizes = coalitions.sum(axis=1)
    groups = [coalitions[sizes == size] for size in range(1, n)]
    if min(map(len, groups)) < 2:
        raise FedworthError("The result holds too few coalitions of some size for the surrogate.")
    return plan.report(game, estimator, cache, fit(groups, cache))


class _Saved(Game):
    def __init__(self, result: Result) -> None:
        self.clients, self._utilities = tuple(result.values), result.utilities

    def scores(self, coalitions: Coalitions) -> Floats:
        with refusing("The result lacks the utility of a coalition that its estimator scores", KeyError):
            return np.array([[self._utilities[coalition_name(key)]] for key in coalition_keys(coalitions)])
