"""A result's utilities, checked against the run and the test set."""

import math
from itertools import zip_longest
from typing import Any

import numpy as np

from fedworth.clients import Client
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Game
from fedworth.estimators.recompute import saved_coalitions
from fedworth.estimators.utility_cache import UtilityCache, coalition_name
from fedworth.files import PathLike
from fedworth.games import GAMES
from fedworth.games.roster import Rostered, payees
from fedworth.policy import Policy
from fedworth.results import Result
from fedworth.results.options import ModelOptions
from fedworth.run import Run
from fedworth.scoring.metrics import MetricChoice
from fedworth.scoring.setup import ScoringInputs
from fedworth.valuation import attendance, make_game, signs, with_scores_alone
from fedworth.verification.differences import fail

# The perceptron scorer's shortcut, and another machine's rounding, can each turn a few test rows.
_TOLERANCE, _ROWS = 0.005, 2
# Such errors fall either way, so on average they favour no member by more than this part of it.
_LEAN = 0.1
_MISMATCH = "The result does not match the run"


def rescore(
    result: Result,
    run: PathLike | Run,
    model: Any,
    test: Any,
    metric: MetricChoice | None,
    evaluate: Any,
    device: Any,
) -> float:
    """Score every coalition again, and return the largest difference."""
    if result.evaluator == "predictions":
        raise FedworthError("The result was made from predictions. To rescore it, give --predictions.")
    kind = choose("recorded game", str(result.game), GAMES)
    if (result.evaluator == "evaluate") != (evaluate is not None):
        way = "`evaluate`" if evaluate is None else "a model and a test set"
        raise FedworthError(f"The result was scored through {way}. Rescoring needs the same.")
    check_rescorable(result, kind.revision, evaluate or metric)
    run = run if isinstance(run, Run) else Run(run)
    if run.fingerprint != result.run:
        raise FedworthError(
            f"{run.path} is not the result's run: its fingerprint is {run.fingerprint}, not {result.run}."
        )
    # Format version 1 took whatever the run lacked from the model.
    is_first_format = result.baseline is None
    options = ModelOptions(as_given=("*",)) if is_first_format else result.options
    inputs = ScoringInputs(
        model, test, evaluate, result.metric if metric is None else metric, result.seed, device, options
    )
    game = make_game(
        run,
        inputs,
        kind,
        "initial" if result.baseline is None else result.baseline,
        result.test_sha256,
        policy=result.policy,
    )

    members = payees(run.clients, result.policy or Policy())
    rostered, found = Rostered(game, members), game.provenance
    facts = {
        "metric": (result.metric, found.metric),
        "built-in metric": (result.has_built_in_metric, found.metric_built_in),
        "higher is better": (result.higher_is_better, found.higher_is_better),
        "test set hash": (result.test_sha256, found.test_sha256),
        "test rows": (result.test_rows, found.test_rows),
        "agreed policy": (result.agreed_policy, run.policy),
        "members": (tuple(result.values), rostered.clients),
        "rounds": (result.rounds, len(run.rounds)),
    }
    differences = [
        f"{name}: the result has {saved}, the run gives {due}"
        for name, (saved, due) in facts.items()
        if saved != due
    ]
    differences += [
        f"attendance of {due.client!r}: the result has {saved and dict(saved)}, the run gives {dict(due)}"
        for saved, due in zip_longest(result.attendance, attendance(run, members))
        if due and saved != due
    ]
    differences += ["it lists clients that the run lacks"] * (len(result.attendance) > len(run.clients))
    fail(_MISMATCH, differences)
    if not is_first_format:  # whose signs came from another audit
        saved, due = (
            {(s.client, s.kind) for s in each if s.can_stop_pay}
            for each in (result.signs, signs(game, result))
        )
        differences = [f"it lacks the warning sign {kind} for {client!r}" for client, kind in due - saved]
        differences += [
            f"it has a warning sign {kind} for {client!r} without cause" for client, kind in saved - due
        ]
        fail(_MISMATCH, differences)
    return compare(result, rostered, with_scores_alone(without_scores_alone(result), game, members).alone)


def check_rescorable(result: Result, revision: int, metric: MetricChoice | None) -> None:
    if result.revision != revision:
        raise FedworthError(
            f"The result's own figures hold, but this release cannot rescore it: it was made by revision "
            f"{result.revision} of the game {result.game}, and this is revision {revision}. "
            f"To rescore it, install fedworth {result.library}."
        )
    if metric is None and not result.has_built_in_metric:
        raise FedworthError(f"The result's metric is the function {result.metric}. Give it with --metric.")


def without_scores_alone(result: Result) -> Result:
    return result.model_copy(
        update={"members": tuple(m.model_copy(update={"alone": None}) for m in result.members)}
    )


def compare(result: Result, game: Game, alone: dict[Client, float]) -> float:
    coalitions, saved = saved_coalitions(result), np.array(list(result.utilities.values()))
    cache = UtilityCache(game)
    found = cache(coalitions)[:, 0]
    cache.disk.discard()
    # Which finite score was the lowest so far depends on the order in which an estimator asked.
    stand_ins = np.isin(list(result.utilities), list(map(coalition_name, cache.non_finite)))
    found[stand_ins] = saved[stand_ins].clip(found.min(), result.nobody)
    # Errors in `mr` add up over its rounds.
    scale = max(abs(result.nobody), abs(result.everyone)) * max(1, len(game.rounds)) ** 0.5
    part = max(_TOLERANCE, _ROWS / (result.test_rows or math.inf))
    errors, allowed = saved - found, part * np.maximum(scale, np.abs(found))
    fail(
        _MISMATCH,
        [
            f"the coalition {_named(game, coalitions[row])} is said to score {saved[row]:.6g}, "
            f"and scores {found[row]:.6g}"
            for row in np.flatnonzero(np.abs(errors) > allowed)
        ],
    )
    fail(
        _MISMATCH,
        [
            f"the score of {member!r} alone: the result has {result.alone.get(member)}, "
            f"the run gives {alone.get(member)}"
            for member in result.values
            if (member in alone) != (member in result.alone)
            or abs(alone.get(member, 0) - result.alone.get(member, 0))
            > part * max(scale, abs(alone.get(member, 0)))
        ],
    )
    relative, joined = errors / np.maximum(allowed, 1e-300), coalitions.sum(axis=0)
    inside = np.array([relative[column].sum() for column in coalitions.T])
    lean = inside / joined - (relative.sum() - inside) / (len(saved) - joined)
    # Among few coalitions, one honest error is a large part of the mean.
    most = _LEAN + 1 / np.minimum(joined, len(saved) - joined)
    fail(
        _MISMATCH,
        [
            f"its utilities lean {'towards' if lean[i] > 0 else 'against'} {game.clients[i]!r}"
            for i in np.flatnonzero(np.abs(lean) > most)
        ],
    )
    return float(np.abs(errors).max())


def _named(game: Game, coalition: Any) -> str:
    names = [repr(game.clients[i]) for i in np.flatnonzero(coalition)]
    return "[" + ", ".join(names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8) + "]"
