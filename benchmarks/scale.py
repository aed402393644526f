"""Many clients and rounds: memory, and how the cost grows."""

import tempfile
import time
from pathlib import Path

import numpy as np
from common import arguments, in_fresh_process

import fedworth
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import Training, federate, load_data
from fedworth.valuation import make_game


def recorded(data, folder, clients, rounds, turnout, solo=False):
    training = Training(rounds=rounds, epochs=1, batch=32, rate=0.05, turnout=turnout)
    federation = federate(data, "dirichlet-0.5", clients, training=training, rows=min(200 * clients, 54_000))
    return federation, federation.record(Path(tempfile.mkdtemp(dir=folder)), solo=solo)


def valued(path, device):
    result = fedworth.value(path, device=device)
    return f"{result.evaluations:,} coalitions, sampling moves at most {result.pot_noise:.1%} of a pot"


def hundred(data, folder, device):
    summary, peak = in_fresh_process(valued, recorded(data, folder, 100, 100, 0.2)[1].path, device)
    print(f"100 clients, 100 rounds, 20% turnout, defaults: {summary}, {peak:.2f} GB", flush=True)


def thousand(data, folder, device):
    _, run = recorded(data, folder, 1000, 20, 0.2, solo=True)
    summary, peak = in_fresh_process(valued, run.path, device)
    print(f"1,000 clients, 20 rounds, 20% turnout, solo runs, defaults: {summary}, {peak:.2f} GB", flush=True)


def growth(data, folder, device):
    print("Processor time to open a run and score 500 coalitions by replay, after growing one thing tenfold")

    def cost(clients=10, rounds=10, rows=1000):
        federation, run = recorded(data, folder, clients, rounds, 1)
        rng = np.random.default_rng(0)
        start = time.process_time()
        test = tuple(part[:rows] for part in data.test)
        game = make_game(fedworth.Run(run.path), ScoringInputs(federation.model, test, device=device))
        game(rng.random((500, clients)) < rng.random((500, 1)))
        return time.process_time() - start

    cost()
    base, forty = cost(), cost(clients=5, rounds=40)
    print(f"  clients 10 to 100: {cost(clients=100) / base:.1f}x")
    print(f"  rounds 10 to 100: {cost(rounds=100) / base:.1f}x")
    print(f"  rounds 40 to 400: {cost(clients=5, rounds=400) / forty:.1f}x")
    print(f"  test rows 1,000 to 10,000: {cost(rows=10_000) / base:.1f}x", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, hundred, thousand)}
    chosen = arguments(__doc__, *parts)
    mnist = load_data(chosen.data)
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen.only:
            parts[name](mnist, scratch, chosen.device)
