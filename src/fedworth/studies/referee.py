"""Holding any method against true retraining."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd

from fedworth.clients import Client
from fedworth.estimators import AdjustedTmc, Floats, shapley
from fedworth.results import Result
from fedworth.run import Run
from fedworth.scoring.metrics import MetricChoice
from fedworth.simulation import Federation, Retrain
from fedworth.valuation import value

WITHOUT_SOLOS = "replay, no solo runs"
Values = Mapping[Client, float]
Method = Callable[[Run], Values | Result]


def equal_split(run: Run) -> Values:
    return dict.fromkeys(run.clients, 1.0)


def split_by_size(run: Run) -> Values:
    return {client: max(round_.weights.get(client, 0) for round_ in run.rounds) for client in run.clients}


def compare(
    federation: Federation, methods: Mapping[str, Method] | None = None, metric: MetricChoice = "accuracy"
) -> pd.DataFrame:
    """How far from exact retraining are `methods`, every recorded game, and the naive splits.

    Args:
        federation: It is recorded with solo runs, and retrained for every coalition.
        methods: By name. Each takes the recorded `Run`, and returns a result or {client: value}.
        metric: As for `fedworth.value`.

    Returns:
        A row for each method. `misallocated` is the part of a pot paid to the wrong clients, and `distance`
        is between the standardised values. For a result, `covered` is the part of retraining's shares that
        its intervals hold, and `margin` their mean half-width over an equal share.

    Example:
        >>> from fedworth.simulation import Training, federate
        >>> training = Training(rounds=3, epochs=2, rate=0.2)
        >>> federation = federate("digits", "label-flipper", 3, training=training)
        >>> errors = compare(federation)["misallocated"]
        >>> bool(errors["replay"] < errors["equal"])
        True
    """
    truth = shapley(Retrain(federation, metric), estimator="exact")
    due = np.array(list(truth.shares.values()))
    valued = partial(
        value, model=federation.model, metric=metric, device=federation.device, estimator="exact"
    )
    with tempfile.TemporaryDirectory() as scratch:
        run, bare = (federation.record(Path(scratch, str(solo)), solo=solo) for solo in (True, False))
        built_in: dict[str, Method] = {
            **{game: partial(valued, game=game) for game in ("replay", "blend")},
            WITHOUT_SOLOS: lambda _: valued(bare),
            **{game: lambda _, game=game: valued(bare, game=game) for game in ("or", "mr")},
            "gtg-shapley": lambda _: valued(
                bare, game="gtg", estimator=AdjustedTmc(tolerance=0.001, of_gain=False)
            ),
            "equal": equal_split,
            "by size": split_by_size,
        }
        found = {name: method(run) for name, method in {**(methods or {}), **built_in}.items()}
    errors = {name: _errors(federation, values, due) for name, values in found.items()}
    return pd.DataFrame.from_dict(errors, orient="index").rename_axis("method")


def _errors(federation: Federation, found: Values | Result, due: Floats) -> dict[str, float]:
    values = in_order_of(federation, found)
    errors = {"misallocated": misallocated(values, due), "distance": distance(values, due)}
    if isinstance(found, Result) and found.members[0].share:
        shares = dict(zip(federation.clients, due, strict=True))
        intervals = found.share_intervals
        errors["covered"] = fmean(low <= shares[client] <= high for client, (low, high) in intervals.items())
        errors["margin"] = sum(high - low for low, high in intervals.values()) / 2
    return errors


def in_order_of(federation: Federation, found: Values | Result) -> Floats:
    """A client that never took part is worth nothing."""
    values = found.values if isinstance(found, Result) else found
    return np.array([values.get(client, 0) for client in federation.clients], float)


def misallocated(values: Floats, true_values: Floats) -> float:
    """Negative values are paid nothing. A method that pays nobody misallocates everything."""
    paid, due = values.clip(0), true_values.clip(0)
    return float(np.abs(paid / paid.sum() - due / due.sum()).sum() / 2) if paid.any() else 1.0


def distance(values: Floats, true_values: Floats) -> float:
    return float(np.linalg.norm(standardised(values) - standardised(true_values)))


def standardised(values: Floats) -> Floats:
    return values / values.sum() if values.sum() else np.full(len(values), np.nan)
