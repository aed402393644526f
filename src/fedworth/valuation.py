"""The one entry point: from a recorded run to its clients' values."""

import hashlib
import logging
from collections.abc import Iterator
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
from torch import nn

from fedworth.architectures import ARCHITECTURES
from fedworth.audit import warning_signs
from fedworth.clients import Client
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Estimator, Plan
from fedworth.files import PathLike
from fedworth.games import GAMES
from fedworth.games.roster import Rostered, payees
from fedworth.policy import Policy, PolicyChoice, as_policy
from fedworth.policy.terms import spelled_out
from fedworth.results import Attendance, Result
from fedworth.run import Run
from fedworth.run.states import full_precision
from fedworth.scoring import Network, TestSet, choose_scorer
from fedworth.scoring.metrics import MetricChoice, find_metric
from fedworth.scoring.module.output_layer import output_layer
from fedworth.updates import History, TensorRoles

_DEFAULTS = {"game": "replay", "estimator": "auto", "metric": "accuracy", "seed": 0}


def value(
    run: PathLike | Run,
    model: nn.Module | None = None,
    test: Any = None,
    *,
    policy: PolicyChoice = None,
    game: str | None = None,
    estimator: str | Estimator | None = None,
    metric: MetricChoice | None = None,
    budget: int | None = None,
    precision: float | None = None,
    seed: int | None = None,
    device: str | torch.device = "auto",
    cluster: str | bool | None = None,
    allow_incomplete: bool = False,
) -> Result:
    """Each client's Shapley value in a recorded run, with a 95% interval.

    `model` is the module that was trained; it is copied, never changed. `test` is a pair
    (inputs, labels), a Dataset or a DataLoader. A simulated run brings both with it.
    `budget` is the most distinct coalitions to use, and `precision` the most of a pot that
    sampling noise may move. `policy` is a Policy or its file. What neither it nor a keyword
    sets is game="replay", estimator="auto", metric="accuracy" and seed=0. `cluster` is the address of
    a Ray cluster to score on, or True for the current one.
    """
    given = as_policy(policy)
    policy = given or Policy()
    terms = _settled(
        policy, game=game, estimator=estimator, metric=metric, budget=budget, precision=precision, seed=seed
    )
    game_type, metric_type = choose("game", terms.pop("game"), GAMES), find_metric(terms.pop("metric"))
    run = run if isinstance(run, Run) else Run(run)
    if not allow_incomplete:
        run.check_complete()
    if not run.clients:
        raise FedworthError(
            f"The run {run.path} has no rounds with any client in them, so there is nothing to value."
        )
    members = payees(run.clients, policy)
    plan = Plan(len(set(members.values())), **terms)
    if warning := policy.departure_from(run.policy):
        logging.getLogger("fedworth").warning(warning)

    model, test = with_simulation(run, model, test)
    played = make_game(run, model, test, game_type, metric_type, plan.seed, device)
    test_sha256 = hash_rows(played.scorer.test)
    if policy.test_set not in (None, test_sha256):
        raise FedworthError(
            f"This is not the policy's test set: its hash is {test_sha256}, and the policy names "
            f"{policy.test_set}. Use the agreed rows, in the agreed order."
        )
    result = plan.solve(Rostered(played, members) if policy.roster else played, cluster)
    return result.model_copy(
        update={
            "library": version("fedworth"),
            "revision": played.revision,
            "test_sha256": test_sha256,
            "policy": given,
            "agreed_policy": run.policy,
            "rounds": len(run.rounds),
            "attendance": attendance(run, members),
            "signs": warning_signs(played.history),
            "notes": (*_notes(run, policy), *result.notes),
        }
    )


@full_precision()
def make_game(
    run: Run, model: Any, test: Any, game_type: Any, metric: Any, seed: int = 0, device: Any = "auto"
) -> Any:
    network = Network(model, run.initial(), device)
    rows = TestSet(test, network.dtype, network.device, seed)
    parameters, buffers = network.parameters_and_buffers(run.changed_keys())
    head = {key: 0 for key in output_layer(network, rows.batches[0].first(4)) if key in parameters}
    history = History(run, TensorRoles(parameters, buffers, network.dtype, head))
    return game_type(history, choose_scorer(network, rows, metric, history.ends()))


def hash_rows(test: TestSet) -> str:
    """A SHA-256 of the rows in their order, whatever their batches, precision and device."""
    columns = [*zip(*test.batches, strict=True), [test.labels]]
    whole = hashlib.sha256()
    for parts in columns:
        column = hashlib.sha256(f"{test.rows} x {parts[0].shape[1:].numel()}".encode())
        for part in parts:
            plain = part.detach().to("cpu", torch.float32 if part.is_floating_point() else torch.int64)
            column.update(plain.contiguous().numpy().data)
        whole.update(column.digest())
    return whole.hexdigest()


def attendance(run: Run, members: dict[Client, Client]) -> tuple[Attendance, ...]:
    return tuple(
        Attendance(
            client=client,
            member=members[client],
            rounds=tuple(weights),
            weight=median(weights.values()),
            counted=any(weights.values()),
        )
        for client, weights in run.weights_by_client().items()
    )


def _settled(policy: Policy, **asked: Any) -> dict[str, Any]:
    """Each term from the policy, or else from the caller. They may not disagree."""
    terms = {}
    for term, wish in asked.items():
        agreed = getattr(policy, term)
        if term == "metric" and ":" in (agreed or ""):
            # Opening a policy never runs code, so the function itself comes from the caller.
            if not callable(wish):
                raise FedworthError(
                    f"The policy's metric is a function. Pass it as `metric`, or with --metric {agreed}."
                )
            agreed, name = policy.metric_name, getattr(wish, "__name__", type(wish).__name__)
        else:
            name = "a function" if callable(wish) else wish.name if isinstance(wish, Estimator) else wish
        if None not in (agreed, wish) and spelled_out(name) != spelled_out(agreed):
            raise FedworthError(
                f"The policy's {term} is {agreed}, not {name}. Leave the {term} out, or change the policy."
            )
        terms[term] = next((choice for choice in (wish, agreed) if choice is not None), _DEFAULTS.get(term))
    return terms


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


def with_simulation(run: Run, model: nn.Module | None, test: Any) -> tuple[nn.Module, Any]:
    """Fill in what the caller left out from what a simulated run carries."""
    if simulation := run.simulation():
        settings = simulation.settings
        if len(run.rounds) < settings["rounds"]:
            raise FedworthError(
                f"The simulation {run.path} stopped after {len(run.rounds)} of {settings['rounds']} rounds. "
                "Resume it first."
            )
        test = (simulation.inputs, simulation.labels) if test is None else test
        if model is None and "model" in settings:
            build = choose("built-in model", settings["model"], ARCHITECTURES)
            with torch.random.fork_rng(devices=[]):
                model = build(simulation.inputs.shape[1:], settings["classes"])
    if model is None or test is None:
        missing = " and ".join(
            name for name, given in [("model", model), ("test set", test)] if given is None
        )
        raise FedworthError(f"Valuing {run.path} needs your {missing}, which the run does not hold.")
    return model, test
