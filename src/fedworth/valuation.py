"""The one entry point, and the only place that wires a run, a game, a scorer and an estimator together."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from fedworth.architectures import ARCHITECTURES
from fedworth.audit import warning_signs
from fedworth.audit.non_finite import non_finite_signs
from fedworth.audit.sites import favouring_sites
from fedworth.clients import Client
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Estimator, Game, GameSpec, Plan
from fedworth.estimators.solve import agreed_estimator, automatic
from fedworth.files import PathLike
from fedworth.games import RecordedGame, find_game
from fedworth.games.predictions import PredictionsBlend
from fedworth.games.roster import Rostered, payees
from fedworth.names import agreed_names
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.settling import check_defaults, settled_terms
from fedworth.results import Attendance, Result, Sign
from fedworth.results.method_error import with_method_margins
from fedworth.results.options import ClassAxis, ModelOptions
from fedworth.run import Run
from fedworth.run.manifest import MANIFEST
from fedworth.run.states import full_precision
from fedworth.scoring.metrics import MetricChoice, find_metric
from fedworth.scoring.metrics.custom import metric_name
from fedworth.scoring.setup import ScoringInputs, ScoringSetup
from fedworth.sheets.examples import in_models_order
from fedworth.updates import History

Names = str | Sequence[str] | None


def value(
    run: PathLike | Run,
    model: Any = None,
    test: Any = None,
    *,
    evaluate: Callable[[Any], Any] | None = None,
    policy: PolicyChoice = None,
    game: str | None = None,
    estimator: str | Estimator | None = None,
    metric: MetricChoice | None = None,
    baseline: str | float | None = None,
    budget: int | None = None,
    precision: float | None = None,
    seed: int | None = None,
    rounds: int | None = None,
    device: str | torch.device = "auto",
    cluster: str | bool | None = None,
    allow_incomplete: bool = False,
    class_axis: ClassAxis = None,
    output: str | int | None = None,
    buffers: Names = None,
    output_layer: Names = None,
    as_given: Names = None,
    without_sites: Names = None,
) -> Result:
    """Each client's Shapley value in a recorded run, with a 95% interval.

    Args:
        run: The run, or its folder. A simulated one brings its own model and test set.
        model: The PyTorch module that was trained, which is copied and never changed. Or a function
            `predict(weights, inputs)`, whose `weights` are NumPy arrays under the run's keys.
        test: A pair (inputs, labels), a dict with labels, a Dataset or a DataLoader.
        evaluate: In place of `model` and `test`, a function of such weights that returns a score, or
            `{site: (score, rows)}`. It may have the attributes `higher_is_better` and `batch_size`.
        policy: A Policy or its file. The other terms may not contradict it, nor depart from the defaults
            where it is silent.
        game: How a coalition's score is predicted. By default `auto`.
        estimator: Which coalitions are scored. By default `auto`.
        metric: A name, a function of outputs and labels, or a metric of scikit-learn or torchmetrics.
            By default `accuracy`.
        baseline: The score of the empty coalition: `auto` (the default), `initial`, `chance` or a number.
        budget: The most distinct coalitions to use.
        precision: The most of a pot that sampling noise may move.
        seed: Fixes everything random. By default 0.
        rounds: Value only the first so many. A run that is still being recorded needs this.
        device: Where a module runs.
        cluster: The address of a Ray cluster to score on, or True for the current one.
        allow_incomplete: Value the intact rounds of a run whose recording failed.
        class_axis: The outputs' axis of classes, where the shapes leave it open: 1, -1 or "none".
        output: The key or position of the tensor to score, if the module returns several.
        buffers: The run's keys that hold statistics and not parameters, if the guess is wrong.
        output_layer: The keys of the last layer's weights and bias, if the guess is wrong.
        as_given: The module's tensors that the run lacks on purpose. Here, as in the last two, a name
            may be a prefix or hold a `*`.
        without_sites: Sites whose scores from `evaluate` are left out.

    Returns:
        The values, their intervals and how they were made.

    Example:
        >>> import fedworth, numpy as np
        >>> with fedworth.Recorder("run", {"w": np.zeros(2)}) as recorder:
        ...     models = {"alice": {"w": np.array([2.0, 0.0])}, "bob": {"w": np.array([0.0, 1.0])}}
        ...     recorder.add_round(models, {"alice": 1, "bob": 1}, {"w": np.array([1.0, 0.5])})
        >>> fedworth.value("run", evaluate=lambda weights: weights["w"].sum()).values
        {'alice': 1.25, 'bob': 0.25}
    """
    given = as_policy(policy)
    policy = given or Policy()
    asked = {"game": game, "estimator": estimator, "metric": metric, "baseline": baseline}
    asked |= {"budget": budget, "precision": precision, "seed": seed}
    terms = settled_terms(policy, asked, metric_name(evaluate or metric), evaluate is not None)
    if terms.metric is not None and not evaluate:
        find_metric(terms.metric)  # a slip shows before the run is read
    options = ModelOptions.of(
        class_axis=class_axis,
        output=output,
        buffers=buffers,
        output_layer=output_layer,
        as_given=as_given,
        without_sites=without_sites,
    )
    run = run if isinstance(run, Run) else Run(run)
    if rounds is not None:
        run = run.first(rounds)
    elif run.is_being_recorded and not run.is_part:
        raise FedworthError(
            f"The run {run.path} is still being recorded. Close its recorder, or value what it holds so far "
            f"with rounds={len(run.rounds)}, or --rounds on the command line."
        )
    if given and given.binds(run.policy):
        check_defaults(given, terms)
    if not allow_incomplete:
        run.check_complete()
    if not run.clients:
        raise FedworthError(
            f"The run {run.path} has no rounds with any client in them, so there is nothing to value."
        )
    members = payees(run.clients, policy)
    estimator = agreed_estimator(terms.estimator, policy.settings)
    plan = Plan(len(set(members.values())), estimator, terms.budget, terms.seed, terms.precision)
    if warning := policy.departure_from(run.policy):
        logging.getLogger("fedworth").warning(warning)

    inputs = ScoringInputs(model, test, evaluate, terms.metric, plan.seed, device, options)
    played = make_game(run, inputs, terms.game, terms.baseline, policy.test_set, policy=policy)
    rostered = Rostered(played, members) if policy.roster else played
    result = plan.solve(rostered, cluster)
    result = result.model_copy(
        update={
            "library": version("fedworth"),
            "options": options,
            "policy": given,
            "agreed_policy": run.policy,
            "not_automatic": not_automatic(result, rostered, run),
            "rounds": len(run.rounds),
            "lineage": run.lineage,
            "attendance": attendance(run, members),
            "notes": (*_notes(run, policy), *result.notes),
        }
    )
    if given:
        result.check_valued_under(given)
    result = with_scores_alone(result, played, members)
    return with_method_margins(result).model_copy(update={"signs": signs(played, result)})


@full_precision()
def make_game(
    run: Run,
    inputs: ScoringInputs,
    game: str | type[RecordedGame] = "auto",
    baseline: str | float = "auto",
    test_sha256: str | None = None,
    plain: bool = False,
    policy: Policy | None = None,
) -> RecordedGame:
    """`test_sha256` is the hash that the test set must have. With `plain`, models are scored one by one."""
    kind = find_game(game, run) if isinstance(game, str) else game
    names = (agreed_names(term, run, policy) for term in ("columns", "classes"))
    inputs = replace(inputs, test=in_models_order(inputs.test, *names))
    setup = ScoringSetup(_completed(inputs, run), run.initial(), run.changed_keys())
    found = setup.test.sha256(test_sha256) if setup.test else None
    if test_sha256 not in (None, found):
        raise FedworthError(
            f"This is not the agreed test set: its hash is {found}, not {test_sha256}. Use the agreed rows, "
            "in the agreed order."
            if found
            else "The agreed test set has a hash, and `evaluate` shows none. Give a model and that set."
        )
    history = History(run, setup.roles)
    played = kind(history, setup.scorer(history.ends(), plain), baseline)
    played.provenance = played.provenance.model_copy(update={"test_sha256": found})
    played.make_spec = lambda: GameSpec(
        partial(_rebuild, setup.portable(), kind, baseline, (run.fingerprint, len(run.rounds))),
        (*sorted(run.path.glob("*.safetensors")), run.path / MANIFEST),
        may_use_gpu=str(inputs.device) != "cpu" and isinstance(inputs.model or 0, torch.nn.Module | int),
    )
    return played


def _rebuild(
    inputs: ScoringInputs,
    kind: type[RecordedGame],
    baseline: str | float,
    state: tuple[str, int],
    folder: Path,
    device: str,
) -> Game:
    return make_game(Run(folder).as_of(*state), replace(inputs, device=device), kind, baseline)


def not_automatic(result: Result, game: Game, run: Run | None = None) -> tuple[str, ...]:
    """Those of the result's game and estimator that `auto` would not have picked."""
    estimator = automatic(game, result.budget, result.precision)
    picked = {"game": find_game("auto", run).name if run else result.game, "estimator": estimator.name}
    return tuple(term for term, name in picked.items() if getattr(result, term) != name)


def attendance(run: Run, members: dict[Client, Client]) -> tuple[Attendance, ...]:
    return tuple(
        Attendance(
            client=client,
            member=members[client],
            rounds=tuple(weights),
            weight=2 * median(weight / 2 for weight in weights.values()),  # two of 1e308 have no sum
            counted=any(weights.values()),
        )
        for client, weights in run.weights_by_client().items()
    )


@full_precision()
def with_scores_alone(
    result: Result, game: RecordedGame | PredictionsBlend, members: dict[Client, Client]
) -> Result:
    """A payee of several ids never trained as one, so it takes their coalition's predicted score."""
    if not game.solos:
        return result
    ids: dict[Client, list[int]] = {}
    for place, client in enumerate(game.clients):
        ids.setdefault(members[client], []).extend([place] * bool(game.weights[place]))
    updated = []
    for number, member in enumerate(result.members):
        places, facts = ids[member.client], {}
        if len(places) == 1 and game.solos.usable[places[0]]:
            facts = {"alone": float(game.solos.scores[places[0], 0])}
        elif places and game.solos.usable[places].all():
            score = result.utilities.get(f"{1 << number:x}")
            score = float(game(np.isin(np.arange(len(members)), places)[None])[0]) if score is None else score
            facts = {"alone": score, "alone_is_estimate": True} if np.isfinite(score) else {}
        updated.append(member.model_copy(update=facts))
    return result.model_copy(update={"members": tuple(updated)})


def signs(game: RecordedGame, result: Result) -> tuple[Sign, ...]:
    return (
        *warning_signs(game.history),
        *non_finite_signs(result),
        *favouring_sites(result, game.scorer.site_rows),
    )


def _notes(run: Run, policy: Policy) -> Iterator[str]:
    if run.incomplete:
        yield (
            f"The run is incomplete: recording failed after round {len(run.rounds)}, and later training "
            "is not valued."
        )
    if computed := sum(round_.computed for round_ in run.rounds):
        yield f"{computed} of the rounds lack the server's own aggregate, so nothing checked their weights."
    if absent := sorted(policy.roster.keys() - set(map(str, run.clients))):
        yield f"The roster lists ids that are not in the run, and earn nothing: {', '.join(absent)}."


def _completed(inputs: ScoringInputs, run: Run) -> ScoringInputs:
    """Fill in what the caller left out from what a simulated run carries."""
    model, test, simulation = inputs.model, inputs.test, run.simulation()
    if simulation and not run.is_part and len(run.rounds) < simulation.settings["rounds"]:
        raise FedworthError(
            f"The simulation {run.path} stopped after {len(run.rounds)} of {simulation.settings['rounds']} "
            "rounds. Resume it first."
        )
    if inputs.evaluate is not None:
        if model is not None or test is not None or not callable(inputs.evaluate):
            raise FedworthError(
                "`evaluate` is a function that takes the place of both the model and the test set."
            )
        return inputs
    if simulation:
        test = (simulation.inputs, simulation.labels) if test is None else test
        if model is None and "model" in simulation.settings:
            build = choose("built-in model", simulation.settings["model"], ARCHITECTURES)
            with torch.random.fork_rng(devices=[]):
                model = build(simulation.inputs.shape[1:], simulation.settings["classes"])
    if missing := " and ".join(
        name for name, given in [("model", model), ("test set", test)] if given is None
    ):
        raise FedworthError(
            f"Valuing {run.path} needs your {missing}, which the run does not hold, or else `evaluate`."
        )
    return replace(inputs, model=model, test=test)
