"""CoCoA+ (Ma et al. 2017) for ridge regression and the linear SVM."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedworth import progress
from fedworth.clients import Client, as_client, in_order
from fedworth.crowd.domains import FRACTION, POSITIVE, UP_TO_ONE, Domain, Floats, check
from fedworth.crowd.shards import Shard
from fedworth.crowd.threshold import rounds_constant
from fedworth.errors import FedworthError, choose, whole_number

LOSSES = {"ridge": False, "svm": True}  # whether it is the hinge


@dataclass(frozen=True, eq=False)
class Round:
    objective: float
    gap: float  # the duality gap: the objective is at most this far above its optimum
    thetas: Floats  # what each device certified
    passes: Floats  # how often each device went through its rows


@dataclass(frozen=True, eq=False)
class Fit:
    weights: Floats
    intercept: float
    devices: tuple[Client, ...]  # the order of each round's arrays
    history: list[Round]
    converged: bool
    notes: tuple[str, ...]
    constant: float | None  # of equation 3, with the tolerance as ε; None unless the training converged

    def outputs(self, inputs: Any) -> Any:
        """The prediction for ridge regression. For the SVM, class 1 is where this is positive."""
        return inputs @ self.weights + self.intercept


def train(
    devices: Mapping[Any, Any],
    loss: str = "ridge",
    theta: float | Mapping[Any, float] = 0.5,
    *,
    penalty: float = 0.01,
    intercept: bool = True,
    tolerance: float = 1e-6,
    max_rounds: int = 10_000,
    max_passes: int = 1000,
    aggregation: float = 1.0,
    seed: int = 0,
    watch: Callable[[Round, dict[Client, Floats], Floats], None] | None = None,
) -> Fit:
    """Minimise the mean loss plus `penalty`·‖w‖²/2, until the gap is `tolerance` of the objective.

    `devices` maps each name to (inputs, labels), dense or sparse. `theta` is one accuracy for all,
    or {device: θ} such as `Plan.asked`, and then only those devices train. The intercept is one more
    weight, and is penalised. `aggregation` is 1 to add the updates, and 1/K to average them.
    After each round `watch` gets its figures, the devices' models and their mean, the new model.
    """
    hinge = choose("loss", loss, LOSSES)
    check(
        penalty=(penalty, POSITIVE),
        tolerance=(tolerance, Domain(1e-14, 1)),
        aggregation=(aggregation, UP_TO_ONE),
    )
    max_rounds = whole_number("`max_rounds`", max_rounds, least=1)
    max_passes = whole_number("`max_passes`", max_passes, least=1)
    rng = np.random.default_rng(whole_number("The seed", seed, least=0))
    asked = _asked(devices, theta)
    shards = [Shard(name, devices[name], hinge, intercept) for name in asked]
    _check_alike(dict(zip(asked, shards, strict=True)))

    from fedworth.crowd.ascent import ascend, loss_and_gap

    rows, features = sum(len(shard.labels) for shard in shards), shards[0].features
    scale = aggregation * len(shards) / (penalty * rows)  # σ'/(λn)
    model, converged, done = np.zeros(features + intercept), False, 0.0
    history: list[Round] = []
    with progress.task("Training", 1) as advance:
        while not converged and len(history) < max_rounds:
            total, models, reports = np.zeros_like(model), {}, []
            seeds = rng.integers(2**63, size=len(shards)).tolist()
            for (name, target), shard, stream in zip(asked.items(), shards, seeds, strict=True):
                local, duals = model.copy(), shard.duals.copy()
                problem = *shard.rows, shard.labels, duals, local, hinge
                reports.append(ascend(*problem, shard.norms, scale, target, max_passes, stream))
                shard.duals = duals if aggregation == 1 else shard.duals + aggregation * (duals - shard.duals)
                total += local
                if watch:
                    models[name] = local
            # A device moved its model by σ' times its update, so the mean of the models is CoCoA+'s step.
            model = total / len(shards)
            sums = [loss_and_gap(*shard.rows, shard.labels, shard.duals, model, hinge) for shard in shards]
            mean_loss, gap = (math.fsum(column) / rows for column in zip(*sums, strict=True))
            objective = mean_loss + penalty * float(model @ model) / 2
            history.append(Round(objective, gap, *np.array(reports).T))
            if watch:
                watch(history[-1], models, model)
            converged = gap <= tolerance * (objective - gap)
            closed = 1.0 if converged else math.log(gap / objective) / math.log(tolerance / 2)
            advance(step := max(closed - done, len(history) / max_rounds - done, 0))
            done += step
    notes = _notes(history, asked, converged, max_passes)
    measured = converged and tolerance < 1
    constant = rounds_constant(len(history), max(asked.values()), tolerance) if measured else None
    weights, offset = model[:features], float(model[features:].sum())
    return Fit(weights, offset, tuple(asked), history, converged, notes, constant)


def _asked(devices: Mapping[Any, Any], theta: float | Mapping[Any, float]) -> dict[Client, float]:
    if not isinstance(devices, Mapping):
        raise FedworthError("`devices` must be a dict of {name: (inputs, labels)}.")
    thetas = (
        theta if isinstance(theta, Mapping) else dict.fromkeys(devices, FRACTION.number("`theta`", theta))
    )
    if not thetas:
        raise FedworthError("There is no device to train with.")
    for name in thetas:
        if name not in devices:
            raise FedworthError(f"There is a θ for {name!r}, but no data.")
    return {
        name: FRACTION.number(f"The θ of {name!r}", thetas[name]) for name in in_order(map(as_client, thetas))
    }


def _check_alike(shards: Mapping[Client, Shard]) -> None:
    widths = {shard.features: name for name, shard in shards.items()}
    if len(widths) > 1:
        listed = ", ".join(f"{name!r} has {width}" for width, name in widths.items())
        raise FedworthError(f"The devices differ in their number of features: {listed}.")
    classes = set().union(*(shard.classes for shard in shards.values()))
    if not (classes <= {0, 1} or classes <= {-1, 1}):
        listed = ", ".join(f"{label:g}" for label in sorted(classes)[:5])
        raise FedworthError(f"The SVM's labels must be 0 and 1, or -1 and 1. These include {listed}.")


def _notes(
    history: list[Round], asked: dict[Client, float], converged: bool, max_passes: int
) -> tuple[str, ...]:
    notes, last = [], history[-1]
    if not converged:
        notes.append(
            f"Stopped after {len(history):,} rounds with a gap of {last.gap / last.objective:.2g} of the "
            "objective. More rounds, a larger penalty or features of a like scale would close it."
        )
    if short := (np.array([each.thetas for each in history]) > list(asked.values())).any(axis=0).sum():
        notes.append(f"{short} of the devices did not always certify their θ within {max_passes:,} passes.")
    return tuple(notes)
