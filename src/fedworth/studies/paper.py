"""The experiment of Alshahrani (2023), "Fair Rewards in Federated Learning"."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedworth import progress
from fedworth.estimators import AdjustedTmc, Estimator, Tmc, shapley
from fedworth.games.one_round import OneRound
from fedworth.results import Result
from fedworth.run import Run
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import Data, Federation, Pooled, Retrain, Training, federate
from fedworth.simulation.splits import PAPER_CLIENTS, PAPER_SPLITS
from fedworth.studies.checkpoint import Checkpoint
from fedworth.studies.referee import Method, Values, equal_split, in_order_of, split_by_size, standardised
from fedworth.valuation import make_game, value

TRUTH = "Exact Federated"
POOLED = "Exact Non-Federated"
SETTING = ["case", "clients", "rounds"]
ROUNDS = (5, 10)  # the paper measures errors at the last only, and time at both


@dataclass(frozen=True)
class Scale:
    """The defaults are the paper's."""

    training: Training
    rows: int | None = None
    repetitions: int = 5
    retrainings: int = 3


class _Algorithm2(OneRound):
    """OR with no shortcut: every coalition's model takes every round's step."""

    def prepare(self) -> list[str]:
        self._matrix, self._rounds = self.matrix, self.history.rounds
        return []


def run_experiment(
    data: Data,
    scale: Scale,
    clients: Sequence[int],
    retrain_up_to: int,
    seed: int,
    device: str,
    checkpoint: Checkpoint,
) -> pd.DataFrame:
    """One row for each case, size, repetition and method, with its time and standardised values."""

    def federation(case: str, n: int, rounds: int, repetition: int) -> Federation:
        training = replace(scale.training, rounds=rounds)
        return federate(
            data, case, n, training=training, rows=scale.rows, seed=seed + repetition, device=device
        )

    parts = list(_parts(scale, clients, retrain_up_to))
    rows = []
    with progress.task("The paper's experiment", sum(cost for *_, cost in parts)) as advance:
        for setting, name, work, cost in parts:
            found = checkpoint.once("-".join(map(str, (name, *setting))), lambda: work(federation(*setting)))  # noqa: B023
            rows += [dict(zip([*SETTING, "repetition"], setting, strict=True)) | row for row in found]
            advance(cost)
    return pd.DataFrame(rows)


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Means over repetitions, with AED and MED from the mean of the retrainings."""
    rows = []
    for setting, methods in runs.groupby(SETTING, sort=False):
        truths = methods[methods["method"] == TRUTH]["shares"].tolist()
        for method, repetitions in methods.groupby("method", sort=False):
            shares = np.array(repetitions["shares"].tolist())
            distances = (
                np.linalg.norm(shares - np.mean(truths, axis=0), axis=1) if truths else np.array([np.nan])
            )
            rows.append(
                dict(zip(SETTING, setting, strict=True))
                | {"method": method, "aed": distances.mean(), "med": distances.max()}
                | {
                    column: repetitions[column].astype(float).mean()
                    for column in ("seconds", "evaluations", "permutations")
                }
                | {"shares": shares.mean(axis=0).tolist()}
            )
    return pd.DataFrame(rows)


_Work = Callable[[Federation], list[dict[str, Any]]]


def _parts(
    scale: Scale, clients: Sequence[int], retrain_up_to: int
) -> Iterator[tuple[tuple[str, int, int, int], str, _Work, float]]:
    """Each piece of work, with a rough cost in trainings of the whole federation."""
    for n, case, rounds, repetition in product(clients, PAPER_SPLITS, ROUNDS, range(scale.repetitions)):
        setting = case, n, rounds, repetition
        yield setting, "shortcuts", _shortcuts, 1 + 2**n / 100
        if rounds == ROUNDS[-1] and n <= retrain_up_to and repetition < scale.retrainings:
            yield setting, "retrain", partial(_referee, TRUTH, Retrain, "initial"), 2 ** (n - 1)
        if rounds == ROUNDS[-1] and n == PAPER_CLIENTS <= retrain_up_to:
            # The paper takes U(nobody) as 0 here.
            yield setting, "pooled", partial(_referee, POOLED, Pooled, 0.0), 2 ** (n - 1)


def _referee(
    name: str, game: type[Retrain | Pooled], baseline: str | float, federation: Federation
) -> list[dict[str, Any]]:
    return [_timed(name, federation, lambda: shapley(game(federation, baseline=baseline), estimator="exact"))]


def _shortcuts(federation: Federation) -> list[dict[str, Any]]:
    def as_in_the_paper(game_type: type[OneRound], estimator: str | Estimator, run: Run) -> Result:
        inputs = ScoringInputs(federation.model, federation.test, device=federation.device)
        # One model at a time, so that the times can be set beside the paper's.
        game = make_game(run, inputs, game_type, "initial", plain=True)
        return shapley(game, estimator=estimator, seed=federation.seed)

    methods: dict[str, Method] = {
        "OR": partial(as_in_the_paper, _Algorithm2, "exact"),
        "Adjusted OR": partial(as_in_the_paper, OneRound, "exact"),
        "OR-TMC": partial(as_in_the_paper, OneRound, Tmc.as_printed()),
        "Adjusted OR-TMC": partial(as_in_the_paper, OneRound, AdjustedTmc.as_printed()),
        "replay": partial(value, baseline="initial", estimator="exact", device=federation.device),
        "equal": equal_split,
        "by size": split_by_size,
    }
    with tempfile.TemporaryDirectory() as scratch:
        run = federation.record(Path(scratch, "run"), solo=False)
        as_in_the_paper(OneRound, "leave-one-out", run)  # so that no method pays for a cold start
        return [_timed(name, federation, partial(method, run)) for name, method in methods.items()]


def _timed(name: str, federation: Federation, work: Callable[[], Values | Result]) -> dict[str, Any]:
    start = time.perf_counter()
    found = work()
    seconds = time.perf_counter() - start
    return {
        "method": name,
        "seconds": seconds if isinstance(found, Result) else None,
        "evaluations": getattr(found, "evaluations", None),
        "permutations": getattr(found, "permutations", None),
        "shares": standardised(in_order_of(federation, found)).tolist(),
    }
