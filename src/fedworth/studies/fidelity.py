"""Every game against retraining, on splits where the clients really differ."""

from itertools import product
from typing import Any

import pandas as pd

from fedworth import progress
from fedworth.simulation import Data, Training, federate
from fedworth.simulation.splits import HARD_SPLITS
from fedworth.studies.checkpoint import Checkpoint
from fedworth.studies.referee import compare

CLIENTS = 6
REGIMES = {
    "everyone": Training(rounds=15, epochs=2, rate=0.03),
    "60% turnout": Training(rounds=20, epochs=2, rate=0.03, turnout=0.6),
}


def run_study(
    data: Data, rows: int, repetitions: int, seed: int, device: str, checkpoint: Checkpoint
) -> pd.DataFrame:
    """One row for each split, regime, repetition and method."""
    rows = min(rows, len(data.train[1]))

    def measure(split: str, regime: str, repetition: int) -> Any:
        federation = federate(
            data, split, CLIENTS, training=REGIMES[regime], rows=rows, seed=seed + repetition, device=device
        )
        return compare(federation).reset_index().to_dict("records")

    settings, found = list(product(HARD_SPLITS, REGIMES, range(repetitions))), []
    with progress.task("Games against retraining", len(settings)) as advance:
        for setting in settings:
            name = "-".join(map(str, ("fidelity", *setting))).replace("% ", "-")
            labels = dict(zip(("split", "regime", "repetition"), setting, strict=True))
            found += [labels | row for row in checkpoint.once(name, lambda: measure(*setting))]  # noqa: B023
            advance(1)
    return pd.DataFrame(found)
