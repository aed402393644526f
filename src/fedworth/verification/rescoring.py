"""A result's utilities, checked against the run and the test set."""

from functools import partial
from itertools import zip_longest
from typing import Any

from fedworth.clients import Client
from fedworth.errors import FedworthError, choose
from fedworth.estimators.sampled_rows import pilot_finds
from fedworth.estimators.solve import is_chosen_by_cost
from fedworth.files import PathLike
from fedworth.games import GAMES, RecordedGame
from fedworth.games.roster import Rostered, payees
from fedworth.payouts import Payout
from fedworth.policy import Policy
from fedworth.results import Result, Sign
from fedworth.results.options import ModelOptions
from fedworth.run import Run
from fedworth.scoring.metrics import MetricChoice
from fedworth.scoring.setup import ScoringInputs
from fedworth.valuation import attendance, make_game, not_automatic, signs
from fedworth.verification.comparison import MISMATCH, compare_scores
from fedworth.verification.differences import fail, unequal
from fedworth.verification.ties import shaken_games


def rescore_all(
    result: Result, payout: Payout | None, run: PathLike | Run, *scoring: Any
) -> tuple[float, list[str]]:
    """The result, and those of earlier instalments. `scoring` is the rest of `rescore`'s arguments."""
    run = run if isinstance(run, Run) else Run(run)
    largest, notes = rescore(result, run, payout, *scoring)
    for number, earlier in enumerate(payout.earlier if payout else (), 1):
        assert earlier.result
        then, kind = earlier.result, GAMES.get(str(earlier.result.game))
        if (then.test_sha256, then.metric) != (result.test_sha256, result.metric):
            notes.append(f"Not rescored: instalment {number}, which used another test set or metric.")
        elif kind and kind.revision != then.revision:
            notes.append(f"Not rescored: instalment {number}, which needs fedworth {then.library}.")
        elif then != result:
            try:
                largest = max(largest, rescore(then, run, earlier, *scoring)[0])
            except FedworthError as error:
                raise FedworthError(f"Instalment {number} of the payout does not hold. {error}") from error
    return largest, notes


def rescore(
    result: Result,
    whole: Run,
    payout: Payout | None,
    model: Any,
    test: Any,
    metric: MetricChoice | None,
    evaluate: Any,
    device: Any,
) -> tuple[float, list[str]]:
    """Score every coalition again. Return the largest difference, and what the reader should know."""
    if result.evaluator == "predictions":
        raise FedworthError("The result was made from predictions. To rescore it, give --predictions.")
    kind = choose("recorded game", str(result.game), GAMES)
    if (result.evaluator == "evaluate") != (evaluate is not None):
        way = "`evaluate`" if evaluate is None else "a model and a test set"
        raise FedworthError(f"The result was scored through {way}. Rescoring needs the same.")
    check_rescorable(result, kind.revision, evaluate or metric)
    run = whole.as_of(result.run, result.rounds)
    # Format version 1 took whatever the run lacked from the model.
    options = ModelOptions(as_given=("*",)) if result.is_first_format else result.options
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
    _check_facts(result, run, game, members)
    if not result.is_first_format:  # whose signs came from another audit
        _check_signs(result, signs(game, result))
    largest = compare_scores(result, game, members, payout, partial(shaken_games, game))
    return largest, _added_since(run, whole)


def check_rescorable(result: Result, revision: int, metric: MetricChoice | None) -> None:
    if result.revision != revision:
        raise FedworthError(
            f"The result's own figures hold, but this release cannot rescore it: it was made by revision "
            f"{result.revision} of the game {result.game}, and this is revision {revision}. "
            f"To rescore it, install fedworth {result.library}."
        )
    if metric is None and not result.has_built_in_metric:
        raise FedworthError(f"The result's metric is the function {result.metric}. Give it with --metric.")


def _added_since(run: Run, whole: Run) -> list[str]:
    solos = sum(map(len, whole.solos.values())) - sum(map(len, run.solos.values()))
    counts = {"rounds": len(whole.rounds) - len(run.rounds), "solo models": solos}
    added = " and ".join(f"{what} ({count:,})" for what, count in counts.items() if count)
    return [f"The run also holds later {added}, which this result does not value."] * bool(added)


def _check_facts(result: Result, run: Run, game: RecordedGame, members: dict[Client, Client]) -> None:
    found, rostered = game.provenance, Rostered(game, members)
    facts = {
        "metric": (result.metric, found.metric),
        "built-in metric": (result.has_built_in_metric, found.metric_built_in),
        "higher is better": (result.higher_is_better, found.higher_is_better),
        "test set hash": (result.test_sha256, found.test_sha256),
        "test rows": (result.test_rows, found.test_rows),
        "agreed policy": (result.agreed_policy, run.policy),
        "members": (tuple(result.values), rostered.clients),
        "rounds": (result.rounds, len(run.rounds)),
        "made by `value`": (result.library is not None, True),
    }
    if result.is_first_format:
        facts["solo runs, which format version 1 never had"] = (False, bool(run.solos))
    else:
        facts["same history of rounds"] = (result.lineage == run.lineage, True)
        facts["not automatic"] = (result.not_automatic, _not_automatic_then(result, rostered, run))
    if result.row_sample and result.values.keys() == set(rostered.clients):
        facts["same spreads in the pilot"] = (pilot_finds(result.row_sample, rostered, result.seed), True)
    differences = unequal(facts, "the run gives")
    differences += [
        f"attendance of {due.client!r}: the result has {saved and dict(saved)}, the run gives {dict(due)}"
        for saved, due in zip_longest(result.attendance, attendance(run, members))
        if due and saved != due
    ]
    differences += ["it lists clients that the run lacks"] * (len(result.attendance) > len(run.clients))
    fail(MISMATCH, differences)


def _not_automatic_then(result: Result, game: Rostered, run: Run) -> tuple[str, ...]:
    """Release 0.3.0 chose between its two estimators by other costs, so there its own word stands."""
    found = not_automatic(result, game, run)
    was_open = result.estimator in ("exact", "surrogate") and is_chosen_by_cost(game, result.budget)
    if not (was_open and str(result.library).startswith("0.3.")):
        return found
    return ("game",) * ("game" in found) + ("estimator",) * ("estimator" in result.not_automatic)


def _check_signs(result: Result, found: tuple[Sign, ...]) -> None:
    # The evidence holds figures that machines round differently, in words that releases change.
    saved, due = ({s.model_copy(update={"evidence": ""}) for s in each} for each in (result.signs, found))
    lacking = sorted(f"it lacks the warning sign {s.kind} for {s.client!r}" for s in due - saved)
    extra = sorted(f"it has a warning sign {s.kind} for {s.client!r} without cause" for s in saved - due)
    fail(MISMATCH, lacking + extra)
