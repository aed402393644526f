"""A result's utilities, checked against the predictions that it was made from."""

from dataclasses import replace
from math import cos
from typing import Any

from fedworth.audit.predictions import copied_predictions
from fedworth.errors import FedworthError, refusing
from fedworth.games.predictions import PredictionsBlend
from fedworth.games.roster import Rostered, payees
from fedworth.names import agreed_names
from fedworth.payouts import Payout
from fedworth.policy import Policy
from fedworth.predictions.checking import checked
from fedworth.predictions.valuing import EVALUATOR, attendance, make_game
from fedworth.results import Result
from fedworth.scoring.metrics import MetricChoice, find_metric
from fedworth.valuation import not_automatic
from fedworth.verification.comparison import compare_scores
from fedworth.verification.differences import fail, unequal
from fedworth.verification.rescoring import check_rescorable
from fedworth.verification.ties import SHAKE


def rescore_predictions(
    result: Result, payout: Payout | None, given: Any, classes: Any, metric: MetricChoice | None
) -> float:
    """Score every coalition again, with the result's weights, and return the largest difference."""
    if result.evaluator != EVALUATOR:
        raise FedworthError("The result was not made from predictions. Rescoring it needs its run.")
    check_rescorable(result, PredictionsBlend.revision, metric)
    with refusing("`predictions` must be (alone, together, labels)", TypeError, ValueError):
        alone, together, labels = given
    metric = result.metric if metric is None else metric
    weights = {entry.client: entry.weight for entry in result.attendance}
    if isinstance(alone, dict):  # a table's names are all text
        spelled = {str(client): client for client in weights}
        alone = {spelled.get(name, name): each for name, each in alone.items()}
    names = agreed_names("classes", None, result.policy, classes)
    predictions = checked(alone, together, labels, weights, find_metric(metric), names)
    terms = metric, "auto" if result.baseline is None else result.baseline, result.seed
    game = make_game(predictions, *terms)

    def shaken(sign: int) -> PredictionsBlend:
        """The outputs are given, so only their weighted means are open to rounding."""
        sizes = {c: w * (1 + sign * SHAKE * cos(i)) for i, (c, w) in enumerate(predictions.weights.items())}
        return make_game(replace(predictions, weights=sizes), *terms)

    members = payees(tuple(predictions.weights), result.policy or Policy())
    rostered, signs = Rostered(game, members), copied_predictions(predictions.weights, predictions.outputs)
    facts = ("run", "test_sha256", "test_rows", "game", "metric", "metric_built_in", "higher_is_better")
    words = {"run": "fingerprint of the predictions and weights", "test_sha256": "hash of the labels"}
    pairs = {words.get(fact, fact): (getattr(result, fact), getattr(game.provenance, fact)) for fact in facts}
    pairs |= {
        "members": (tuple(result.values), rostered.clients),
        "not automatic": (result.not_automatic, not_automatic(result, rostered)),
        "attendance": (result.attendance, attendance(predictions, members)),
        "warning signs": ([(s.client, s.kind) for s in result.signs], [(s.client, s.kind) for s in signs]),
    }
    fail("The result does not match the predictions", unequal(pairs, "the predictions give"))
    return compare_scores(result, game, members, payout, lambda: map(shaken, (1, -1)))
