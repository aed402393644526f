"""Wires predictions to the game `blend`, a scorer and an estimator."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedworth.audit.predictions import copied_predictions
from fedworth.clients import Client
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Estimator, GameSpec, Plan
from fedworth.estimators.solve import agreed_estimator
from fedworth.games.predictions import PLACE, PredictionsBlend
from fedworth.games.roster import Rostered, payees
from fedworth.names import agreed_names
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.settling import check_defaults, settled_terms
from fedworth.predictions.checking import Predictions, checked
from fedworth.results import Attendance, Result
from fedworth.results.method_error import with_method_margins
from fedworth.run.states import full_precision
from fedworth.scoring.metrics import MetricChoice, find_metric
from fedworth.scoring.metrics.custom import metric_name
from fedworth.scoring.setup import ScoringInputs, ScoringSetup
from fedworth.updates import ModelBatch
from fedworth.valuation import not_automatic, with_scores_alone

EVALUATOR = "predictions"


def value_predictions(
    alone: Any,
    together: Any,
    labels: Any,
    weights: Any = None,
    *,
    metric: MetricChoice | None = None,
    classes: str | Sequence[Any] | None = None,
    policy: PolicyChoice = None,
    estimator: str | Estimator | None = None,
    baseline: str | float | None = None,
    budget: int | None = None,
    precision: float | None = None,
    seed: int | None = None,
    cluster: str | bool | None = None,
) -> Result:
    """Each member's Shapley value, from predictions on one test set. No run or model is needed.

    Args:
        alone: For each member, the predictions of the model that it trained on its own data: a dict, or a
            DataFrame with a column for each. They are numbers, probabilities, logits or plain classes.
        together: The joint model's, in the same form.
        labels: The truth for the same rows, in the same order.
        weights: For each member, its number of training rows, or whatever else the federation weighs it by.
        metric: As for `value`, like `policy`, `estimator`, `budget`, `precision`, `seed` and `cluster`.
        classes: The labels in the order of the predictions' columns, if that is not the sorted one. Of two,
            a single column is the probability of the second.
        baseline: The score of the empty coalition: a number, or by default the best constant prediction's.

    Returns:
        The values under the game `blend`, their intervals and how they were made.

    Example:
        >>> import fedworth
        >>> alone = {"alice": [0, 0, 1, 0], "bob": [0, 1, 0, 1]}
        >>> weights = {"alice": 300, "bob": 100}
        >>> fedworth.value_predictions(alone, [0, 0, 1, 1], [0, 0, 1, 1], weights=weights).values
        {'alice': 0.375, 'bob': 0.125}
    """
    given = as_policy(policy)
    policy = given or Policy()
    asked = {"game": None, "estimator": estimator, "metric": metric, "baseline": baseline}
    asked |= {"budget": budget, "precision": precision, "seed": seed}
    terms = settled_terms(policy, asked, metric_name(metric), False)
    choose("game for predictions", terms.game, dict.fromkeys(("auto", PredictionsBlend.name)))
    metric = "accuracy" if terms.metric is None else terms.metric
    names = agreed_names("classes", None, policy, classes)
    predictions = checked(alone, together, labels, weights, find_metric(metric), names)
    members = payees(tuple(predictions.weights), policy)
    if policy.binds(None):
        check_defaults(policy, terms)
    estimator = agreed_estimator(terms.estimator, policy.settings)
    plan = Plan(len(set(members.values())), estimator, terms.budget, terms.seed, terms.precision)

    game = make_game(predictions, metric, terms.baseline, plan.seed)
    if policy.test_set not in (None, found := game.provenance.test_sha256):
        raise FedworthError(
            f"These are not the agreed labels: their hash is {found}, not {policy.test_set}. Predictions "
            "show no inputs, so the policy's test_set must be the hash of the labels alone."
        )
    rostered = Rostered(game, members) if policy.roster else game
    result = plan.solve(rostered, cluster)
    absent = sorted(policy.roster.keys() - set(map(str, members)))
    notes = [f"The roster lists ids with no predictions, which earn nothing: {', '.join(absent)}."] * bool(
        absent
    )
    facts = {
        "library": version("fedworth"),
        "policy": given,
        "not_automatic": not_automatic(result, rostered),
        "attendance": attendance(predictions, members),
        "signs": tuple(copied_predictions(predictions.weights, predictions.outputs)),
        "notes": (*notes, *result.notes),
    }
    return with_method_margins(with_scores_alone(result.model_copy(update=facts), game, members))


@full_precision()
def make_game(
    predictions: Predictions, metric: MetricChoice, baseline: str | float, seed: int
) -> PredictionsBlend:
    """To the scorer, a model is its place among the predictions, and an input is the number of a row."""
    outputs, labels = predictions.outputs, predictions.labels
    dtype = torch.float64 if predictions.is_double else torch.float32
    joint = {PLACE: torch.tensor([len(outputs) - 1], dtype=dtype)}

    def look_up(weights: Any, rows: Any) -> Any:
        return outputs[int(weights[PLACE][0])][rows]

    setup = ScoringSetup(
        ScoringInputs(look_up, (np.arange(len(labels)), labels), metric=metric, seed=seed), joint, [PLACE]
    )
    scorer = setup.scorer(ModelBatch.of(joint, {PLACE: joint[PLACE].repeat(2, 1)}, setup.roles))
    constant = [bool((each == each[0]).all()) for each in outputs[:-1]]
    game = PredictionsBlend(scorer, predictions.fingerprint, baseline, predictions.weights, constant)
    assert setup.test
    game.provenance = game.provenance.model_copy(
        update={"evaluator": EVALUATOR, "test_sha256": setup.test.sha256()}
    )
    game.make_spec = lambda: GameSpec(partial(_rebuild, (predictions, metric, baseline, seed)))
    return game


def _rebuild(arguments: tuple[Any, ...], folder: Path, device: str) -> PredictionsBlend:
    return make_game(*arguments)


def attendance(predictions: Predictions, members: dict[Client, Client]) -> tuple[Attendance, ...]:
    return tuple(
        Attendance(client=client, member=members[client], rounds=(), weight=weight, counted=weight > 0)
        for client, weight in predictions.weights.items()
    )
