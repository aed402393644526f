"""How often each warning sign fires on honest runs, and how often cheats are caught.

python benchmarks/warning_signs.py [--data mnist|digits|FOLDER] [--seeds 3] [--cost]
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import fedworth
from fedworth.audit import warning_signs
from fedworth.games import GAMES
from fedworth.scoring.metrics import find_metric
from fedworth.simulation import Training, federate, load_data
from fedworth.valuation import hash_rows, with_simulation

KINDS = ["no-update", "echo", "copy", "weight-jump", "weight-outlier"]
SPLITS = ["iid", "size-skew", "label-noise", "dirichlet-0.1", "shards"]
USUAL = {"rounds": 10, "epochs": 2, "batch": 32, "rate": 0.05}
# Each is a number of clients, a model, and what differs from the usual training.
HONEST = {
    "usual": (6, "perceptron", {}),
    "small steps": (6, "perceptron", {"epochs": 1, "rate": 1e-3}),
    "tiny full-batch steps": (6, "perceptron", {"epochs": 1, "batch": 4096, "rate": 1e-4}),
    "two clients": (2, "perceptron", {"epochs": 1, "rate": 0.01}),
    "one round": (6, "perceptron", {"rounds": 1}),
    "two rounds": (3, "perceptron", {"rounds": 2}),
    "30% turnout": (20, "perceptron", {"turnout": 0.3}),
    "late joiner": (6, "perceptron", {"rounds": 6}),
    "40 rounds": (5, "perceptron", {"rounds": 40, "epochs": 1, "rate": 0.2}),
    "linear model": (6, "linear", {"epochs": 1}),
    "50 parameters": (6, "tiny", {"epochs": 1, "rounds": 15}),
}


def build(name, inputs):
    features = inputs.shape[1:].numel()
    if name == "linear":
        return lambda: nn.Sequential(nn.Flatten(), nn.Linear(features, 10))
    if name == "tiny":
        return lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(features, 4).requires_grad_(False), nn.Linear(4, 10)
        )
    return name


def signs_of(run, model=None, test=None):
    model, test = with_simulation(run, model, test)
    return warning_signs(GAMES["or"](run, model, test, find_metric("accuracy"), 0, "cpu"))


def honest(data, seeds):
    print(f"{'Honest runs':24}{'runs':>6}{'clients':>9}", *KINDS, "refusable", sep="  ")
    for name, (clients, model, changes) in HONEST.items():
        counts = Counter()
        for split, seed in itertools.product(SPLITS, range(seeds)):
            rows = min(6000, len(data.train[1]))
            training = Training(**USUAL | changes)
            made = federate(data, split, clients, build(model, data.train[0]), training, rows=rows, seed=seed)
            if name == "late joiner":  # in the last round only
                made.present = lambda round_: list(range(6 if round_ == 5 else 5))
            with tempfile.TemporaryDirectory() as scratch:
                run = made.record(Path(scratch, "run"))
                signs = signs_of(run, made.model)
            counts.update([sign.kind for sign in signs], runs=1, clients=len(run.clients))
            counts["refusable"] += len({sign.client for sign in signs if sign.no_training})
        figures = (f"{counts[kind]:>{len(kind)}}" for kind in [*KINDS, "refusable"])
        print(f"{name:24}{counts['runs']:>6}{counts['clients']:>9}", *figures, sep="  ", flush=True)


def noise(like, times):
    return torch.randn_like(like) * times * like.norm() / len(like) ** 0.5


def by_layer(step):
    """As loud in each of the perceptron's tensors as the step is."""
    return torch.cat([noise(part, 1) for part in step.split([len(step) - 714, 64, 640, 10])])


# From the global steps so far, and client 0's updates so far, this round's included.
CHEATS = {
    "zeros": lambda steps, first: 0 * first[-1],
    "noise": lambda steps, first: noise(first[-1], 1),
    "echo": lambda steps, first: steps[-1],
    "echo, doubled": lambda steps, first: 2 * steps[-1],
    "echo of the mean step": lambda steps, first: sum(steps) / len(steps),
    "echo + 10% noise": lambda steps, first: steps[-1] + noise(steps[-1], 0.1),
    "echo + 100% noise": lambda steps, first: steps[-1] + noise(steps[-1], 1),
    "echo + 300% noise": lambda steps, first: steps[-1] + noise(steps[-1], 3),
    "echo + noise by layer": lambda steps, first: steps[-1] + by_layer(steps[-1]),
    "copy": lambda steps, first: first[-1],
    "copy + 1% noise": lambda steps, first: first[-1] + noise(first[-1], 0.01),
    "copy, a round late": lambda steps, first: first[-2] if len(first) > 1 else 0 * first[-1],
}


def with_cheat(made, cheat, path):
    """FedAvg in which one more client sends `cheat`."""
    state, keys = made.initial, list(made.initial)

    def flat(model):
        return torch.cat([model[key].flatten() for key in keys])

    def shaped(vector):
        parts = vector.split([state[key].numel() for key in keys])
        return {key: part.view_as(state[key]) for key, part in zip(keys, parts, strict=True)}

    steps, first = [], []
    weights = dict(zip(made.clients, made.sizes.tolist(), strict=True)) | {"cheat": made.sizes[0].item()}
    with fedworth.Recorder(path, state) as recorder:
        for round_ in range(made.training.rounds):
            start = {key: tensor[None] for key, tensor in state.items()}
            jobs = [made.job(start, [place], round_) for place in range(len(made.clients))]
            sent, before = [flat(model) for model in made.train(jobs, round_)], flat(state)
            first.append(sent[0] - before)
            sent.append(before + cheat(steps or [0 * before], first))
            after = sum(w * v.double() for w, v in zip(weights.values(), sent, strict=True))
            after = (after / sum(weights.values())).float()
            steps.append(after - before)
            state = shaped(after)
            recorder.add_round(dict(zip(weights, map(shaped, sent), strict=True)), weights, state)
    return fedworth.Run(path)


def cheats(data, seeds):
    print(f"\n{'Cheats':24}  runs  flagged  refusable  others refusable")
    for name, cheat in CHEATS.items():
        counts = Counter()
        for split, rate, seed in itertools.product(["iid", "dirichlet-0.1"], [0.05, 1e-3], range(seeds)):
            training, rows = Training(**USUAL | {"rate": rate}), min(6000, len(data.train[1]))
            made = federate(data, split, 5, "perceptron", training, rows=rows, seed=seed)
            torch.manual_seed(1000 + seed)  # not the stream that drew the initial model
            with tempfile.TemporaryDirectory() as scratch:
                signs = signs_of(with_cheat(made, cheat, Path(scratch, "run")), made.model, made.test)
            refusable = {sign.client for sign in signs if sign.no_training}
            flagged = any(sign.client == "cheat" for sign in signs)
            counts.update(
                runs=1, flagged=flagged, cheat="cheat" in refusable, others=len(refusable - {"cheat"})
            )
        print(
            f"{name:24}{counts['runs']:>6}{counts['flagged']:>9}{counts['cheat']:>11}{counts['others']:>18}",
            flush=True,
        )


def cost(data):
    """CPU time, as a part of the whole `value` call. Under `or`, the signs also pay for the inner products."""
    print(f"\n{'Cost':34}{'game':>8}{'signs':>8}{'test hash':>11}")
    for clients, rounds, turnout, budget in [(10, 10, 1, None), (100, 100, 0.2, 600), (1000, 10, 0.2, 4100)]:
        training = Training(rounds, 1, 32, 0.05, turnout=turnout)
        with tempfile.TemporaryDirectory() as scratch:
            made = federate(data, "iid", clients, training=training, rows=min(10_000, len(data.train[1])))
            run = made.record(Path(scratch, "run"))
            for name in ["replay", "or"] if clients == 10 else ["or"]:
                whole = seconds(fedworth.value, run, game=name, budget=budget)
                game = GAMES[name](run, *with_simulation(run, None, None), find_metric("accuracy"), 0, "cpu")
                signs, hashing = seconds(warning_signs, game), seconds(hash_rows, game.evaluator.test)
                label = f"{clients} clients, {rounds} rounds, {turnout:.0%}"
                print(f"{label:34}{name:>8}{signs / whole:>8.0%}{hashing / whole:>11.0%}", flush=True)


def seconds(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="digits")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cost", action="store_true", help="time the signs instead")
    arguments = parser.parse_args()
    loaded = load_data(arguments.data)
    if arguments.cost:
        cost(loaded)
    else:
        honest(loaded, arguments.seeds)
        cheats(loaded, arguments.seeds)
