"""A result's utilities, checked against the run and the test set."""

from typing import Any

import numpy as np

from fedworth.audit import warning_signs
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Game
from fedworth.estimators.recompute import saved_coalitions
from fedworth.estimators.utility_cache import UtilityCache
from fedworth.files import PathLike
from fedworth.games import GAMES
from fedworth.games.roster import Rostered, payees
from fedworth.policy import Policy
from fedworth.results import Result
from fedworth.run import Run
from fedworth.scoring.metrics import METRICS, MetricChoice, find_metric
from fedworth.valuation import attendance, hash_rows, make_game, with_simulation
from fedworth.verification.checks import fail

# The tuned evaluator's shortcut, and another machine's rounding, can each turn a few test rows.
_TOLERANCE, _ROWS = 0.005, 2
# Such errors fall either way, so on average they favour no member by more than this part of it.
_LEAN = 0.1


def rescore(
    result: Result, run: PathLike | Run, model: Any, test: Any, metric: MetricChoice | None, device: Any
) -> float:
    """Score every coalition again, and return the largest difference."""
    latest = choose("recorded game", str(result.game), GAMES)
    if result.revision != latest.revision:
        raise FedworthError(
            f"The result's own figures hold, but this release cannot rescore it: it was made by revision "
            f"{result.revision} of the game {result.game}, and this is revision {latest.revision}. "
            f"Rescore with fedworth {result.library}."
        )
    if metric is None and result.metric not in METRICS:
        raise FedworthError(f"The result's metric is the function {result.metric}. Give it with --metric.")
    run = run if isinstance(run, Run) else Run(run)
    if run.fingerprint != result.run:
        raise FedworthError(
            f"{run.path} is not the result's run: its fingerprint is {run.fingerprint}, not {result.run}."
        )
    model, test = with_simulation(run, model, test)
    game = make_game(run, model, test, latest, find_metric(metric or str(result.metric)), result.seed, device)
    if (digest := hash_rows(game.scorer.test)) != result.test_sha256:
        raise FedworthError(
            f"This is not the result's test set: its hash is {digest}, not {result.test_sha256}."
        )

    members = payees(run.clients, result.policy or Policy())
    rostered = Rostered(game, members)
    facts = {
        "metric": (result.metric, game.provenance.metric),
        "number of test rows": (result.test_rows, game.provenance.test_rows),
        "agreed policy": (result.agreed_policy, run.policy),
        "list of members": (tuple(result.values), rostered.clients),
        "attendance": ((result.rounds, result.attendance), (len(run.rounds), attendance(run, members))),
    }
    differences = [f"its {name} is another" for name, (saved, found) in facts.items() if saved != found]
    saved, found = (
        {(s.client, s.kind) for s in signs if s.no_training}
        for signs in (result.signs, warning_signs(game.history))
    )
    differences += [f"it lacks the warning sign {kind} for {client!r}" for client, kind in found - saved]
    differences += [
        f"it has a warning sign {kind} for {client!r} without cause" for client, kind in saved - found
    ]
    fail("The result does not match the run", differences)
    return _compare(result, rostered)


def _compare(result: Result, game: Game) -> float:
    coalitions, saved = saved_coalitions(result), np.array(list(result.utilities.values()))
    cache = UtilityCache(game)
    found = cache(coalitions)[:, 0]
    cache.disk.discard()
    # Errors in `mr` add up over its rounds.
    scale = max(abs(result.nobody), abs(result.everyone)) * max(1, len(game.rounds)) ** 0.5
    part = max(_TOLERANCE, _ROWS / (result.test_rows or 1))
    errors, allowed = saved - found, part * np.maximum(scale, np.abs(found))
    fail(
        "The result does not match the run",
        [
            f"the coalition {_named(game, coalitions[row])} is said to score {saved[row]:.6g}, "
            f"and scores {found[row]:.6g}"
            for row in np.flatnonzero(np.abs(errors) > allowed)
        ],
    )
    relative, joined = errors / np.maximum(allowed, 1e-300), coalitions.sum(axis=0)
    inside = np.array([relative[column].sum() for column in coalitions.T])
    lean = inside / joined - (relative.sum() - inside) / (len(saved) - joined)
    # Among few coalitions, one honest error is a large part of the mean.
    most = _LEAN + 1 / np.minimum(joined, len(saved) - joined)
    fail(
        "The result does not match the run",
        [
            f"its utilities lean {'towards' if lean[i] > 0 else 'against'} {game.clients[i]!r}"
            for i in np.flatnonzero(np.abs(lean) > most)
        ],
    )
    return float(np.abs(errors).max())


def _named(game: Game, coalition: Any) -> str:
    names = [repr(game.clients[i]) for i in np.flatnonzero(coalition)]
    return "[" + ", ".join(names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8) + "]"
