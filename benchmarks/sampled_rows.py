"""How far the payouts of `sampled-rows` lie from those of `exact`, and how often its margins hold."""

import tempfile

import numpy as np
from common import arguments, misplaced
from timed import tasks

import fedworth
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import load_data
from fedworth.valuation import make_game

SEEDS = 5


def row(federation, metric, solo, device):
    with tempfile.TemporaryDirectory() as folder:
        inputs = ScoringInputs(federation.model, federation.test, metric=metric, device=device)
        game = make_game(federation.record(folder, solo=solo), inputs)
        exact = fedworth.shapley(game, estimator="exact").values
        found = [fedworth.shapley(game, estimator="sampled-rows", seed=seed) for seed in range(SEEDS)]
    moved = [misplaced(result.values.values(), exact.values()) for result in found]
    held = [abs(m.value - exact[m.client]) <= m.sampling for result in found for m in result.members]
    return f"{np.mean(moved):.2%}", f"{max(moved):.2%}", f"{np.mean(held):.0%}"


if __name__ == "__main__":
    parts = {task.__name__: task for task in (tasks.cnn, tasks.unet, tasks.transformer)}
    chosen = arguments(__doc__, *parts)
    print(
        "| Model | Solo runs | Of a pot moved | At most | Exact values within the margin |\n"
        + "|---" * 5
        + "|"
    )
    for name in chosen.only:
        made = parts[name](load_data(chosen.data), chosen.device)
        for solo in (False, True):
            print(
                "|",
                " | ".join([name, "yes" if solo else "no", *row(*made, solo, chosen.device)]),
                "|",
                flush=True,
            )
