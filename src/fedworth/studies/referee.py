"""Holding any method against true retraining."""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedworth.clients import Client
from fedworth.estimators import AdjustedTmc, Floats, shapley
from fedworth.results import Result
from fedworth.run import Run
from fedworth.simulation import Federation, Retrain
from fedworth.valuation import value

Values = Mapping[Client, float]
Method = Callable[[Run], Values | Result]


def equal_split(run: Run) -> Values:
    return dict.fromkeys(run.clients, 1.0)


def split_by_size(run: Run) -> Values:
    return {client: max(round_.weights.get(client, 0) for round_ in run.rounds) for client in run.clients}


def compare(federation: Federation, methods: Mapping[str, Method] | None = None) -> pd.DataFrame:
    """How far from exact retraining are `methods`, every recorded game, and the naive splits.

    A method takes the recorded `Run`, and returns a result or {client: value}. `misallocated` is
    the part of a pot paid to the wrong clients, and `distance` is between the standardised values.
    """
    truth = shapley(Retrain(federation), estimator="exact")
    due = np.array(list(truth.shares.values()))
    valued = partial(value, model=federation.model, device=federation.device)
    built_in: dict[str, Method] = {
        **{game: partial(valued, game=game, estimator="exact") for game in ("replay", "or", "mr")},
        "gtg-shapley": partial(valued, game="gtg", estimator=AdjustedTmc(tolerance=0.001)),
        "equal": equal_split,
        "by size": split_by_size,
    }
    with tempfile.TemporaryDirectory() as scratch:
        run = federation.record(Path(scratch, "run"))
        found = {
            name: in_order_of(federation, method(run))
            for name, method in {**(methods or {}), **built_in}.items()
        }
    errors: dict[str, Any] = {
        name: {"misallocated": misallocated(values, due), "distance": distance(values, due)}
        for name, values in found.items()
    }
    return pd.DataFrame.from_dict(errors, orient="index").rename_axis("method")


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
