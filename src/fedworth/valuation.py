"""The one entry point: from a recorded run to its clients' values."""

from typing import Any

import torch
from torch import nn

from fedworth.architectures import ARCHITECTURES
from fedworth.errors import FedworthError, choose
from fedworth.estimators import Estimator, Plan
from fedworth.evaluators.metrics import MetricChoice, find_metric
from fedworth.files import PathLike
from fedworth.games import GAMES
from fedworth.results import Result
from fedworth.run import Run


def value(
    run: PathLike | Run,
    model: nn.Module | None = None,
    test: Any = None,
    *,
    game: str = "replay",
    estimator: str | Estimator = "auto",
    metric: MetricChoice = "accuracy",
    budget: int | None = None,
    precision: float | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    allow_incomplete: bool = False,
) -> Result:
    """Each client's Shapley value in a recorded run, with a 95% interval.

    `model` is the module that was trained; it is copied, never changed. `test` is a pair
    (inputs, labels), a Dataset or a DataLoader. A simulated run brings both with it.
    `budget` is the most distinct coalitions to score, and `precision` the most of a pot that
    sampling noise may move.
    """
    game_type, metric_type = choose("game", game, GAMES), find_metric(metric)
    run = run if isinstance(run, Run) else Run(run)
    if not allow_incomplete:
        run.check_complete()
    if not run.clients:
        raise FedworthError(
            f"The run {run.path} has no rounds with any client in them, so there is nothing to value."
        )
    plan = Plan(len(run.clients), estimator, budget, seed, precision)
    model, test = _with_simulation(run, model, test)
    return plan.solve(game_type(run, model, test, metric_type, plan.seed, device))


def _with_simulation(run: Run, model: nn.Module | None, test: Any) -> tuple[nn.Module, Any]:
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
