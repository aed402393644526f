"""From a game and an estimator to a result."""

import numpy as np
from scipy.special import stdtrit

from fedworth.errors import FedworthError, choose, whole_number
from fedworth.estimators.exact import check_exact, exact
from fedworth.estimators.game import Floats, FunctionGame, Game, Utility
from fedworth.estimators.ledger import Ledger
from fedworth.results import Member, Result

ESTIMATORS = {"auto": "exact", "exact": "exact"}


def shapley(
    utility: Utility | Game,
    n: int | None = None,
    estimator: str = "auto",
    budget: int | None = None,
    seed: int = 0,
) -> Result:
    """The Shapley values of any cooperative game.

    `utility` maps a bool array [coalitions, n] to floats [coalitions], and its clients are 0..n-1.
    A `Game` knows its own clients. `budget` is the most distinct coalitions to score.
    """
    if not isinstance(utility, Game):
        n = whole_number("The number of clients", n, least=1)
        return Plan(n, estimator, budget, seed).solve(FunctionGame(utility, n))
    if n not in (None, len(utility.clients)):
        raise FedworthError(f"The game has {len(utility.clients)} clients, not {n!r}.")
    return Plan(len(utility.clients), estimator, budget, seed).solve(utility)


class Plan:
    """An estimator's settings, checked before any time is spent on a game."""

    def __init__(self, n: int, estimator: str, budget: int | None, seed: int) -> None:
        self.estimator = choose("estimator", estimator, ESTIMATORS)
        self.budget = None if budget is None else whole_number("The budget", budget, least=1)
        self.seed = whole_number("The seed", seed, least=0)
        check_exact(n, self.budget)

    def solve(self, game: Game) -> Result:
        ledger = Ledger(game)
        values = exact(ledger)
        margins = _test_set_margins(values[:, 1:])
        return Result(
            **game.provenance.model_dump(),
            estimator=self.estimator,
            seed=self.seed,
            evaluations=ledger.evaluations,
            nobody=ledger.nobody[0],
            everyone=ledger.everyone[0],
            members=tuple(
                Member(client=client, value=value, interval=(value - margin, value + margin))
                for client, value, margin in zip(game.clients, values[:, 0], margins, strict=True)
            ),
        )


def _test_set_margins(without_each_fold: Floats) -> Floats:
    """Half the 95% interval, by the delete-a-group jackknife."""
    n, folds = without_each_fold.shape
    if not folds:
        return np.zeros(n)
    margins: Floats = stdtrit(folds - 1, 0.975) * np.sqrt((folds - 1) * without_each_fold.var(axis=1))
    return margins
