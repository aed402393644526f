"""How often honest runs are stopped, and how often cheats are. No model is scored, except for --cost.

python benchmarks/warning_signs.py [--only honest cheats solos] [--seeds 2] [--cost MNIST_FOLDER]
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
from fedworth.simulation import Training, federate, load_data
from fedworth.updates import History, TensorRoles

SPLITS = ["iid", "size-skew", "label-noise", "dirichlet-0.1", "shards"]
USUAL = {"rounds": 10, "epochs": 1, "batch": 32, "rate": 0.1}


def frozen(width):
    return nn.Linear(64, width).requires_grad_(False)


MODELS = {
    "perceptron": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
    "small": lambda: nn.Sequential(nn.Flatten(), frozen(4), nn.Linear(4, 10)),
    "batch norm": lambda: nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 10),
    ),
}
# Each is a number of clients, a model, and what differs from the usual training.
HONEST = {
    "Usual": (6, "perceptron", {}),
    "Small steps": (6, "perceptron", {"rate": 1e-3}),
    "Tiny full-batch steps": (6, "perceptron", {"batch": 4096, "rate": 1e-4}),
    "Adam": (6, "perceptron", {"optimizer": "adam", "rate": 0.003}),
    "FedAdam at the server": (6, "perceptron", {"server": "fedadam,rate=0.01"}),
    "Convolutions, BatchNorm": (4, "batch norm", {"rounds": 6}),
    "Two clients": (2, "perceptron", {"rate": 0.01}),
    "One round": (6, "perceptron", {"rounds": 1}),
    "Joins in the last round": (6, "perceptron", {"rounds": 6}),
    "30% turnout": (20, "perceptron", {"turnout": 0.3}),
    "100 clients, 20% turnout": (100, "perceptron", {"turnout": 0.2}),
    "40 rounds": (5, "perceptron", {"rounds": 40, "rate": 0.2}),
    "Linear model": (6, "linear", {}),
    "50 parameters": (6, "small", {"rounds": 15}),
}


def history_of(run, model):
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return History(run, TensorRoles(trained, [], torch.float32))


def stopped(run, model, about_solo):
    signs = warning_signs(history_of(run, model))
    return {sign.client for sign in signs if (sign.is_about_solo if about_solo else sign.no_training)}


def honest(data, seeds):
    print("| Honest runs | Runs | Clients | Stopped for updates | For solo runs | Other signs |")
    for name, (clients, model, changes) in HONEST.items():
        counts = Counter()
        for split, seed in itertools.product(SPLITS, seeds):
            made = federate(data, split, clients, MODELS[model], Training(**USUAL | changes), seed=seed)
            if name == "Joins in the last round":
                made.present = lambda round_: list(range(6 if round_ == 5 else 5))
            with tempfile.TemporaryDirectory() as scratch:
                run = made.record(Path(scratch, "run"))
                signs = warning_signs(history_of(run, made.model))
            counts.update(runs=1, clients=len(run.clients))
            counts.update(
                "updates" if s.no_training else "solo" if s.is_about_solo else "other" for s in signs
            )
        row(name, *(counts[column] for column in ["runs", "clients", "updates", "solo", "other"]))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def noise(like, times=1):
    return torch.randn_like(like) * times * like.square().mean().sqrt()


def fixed_noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(like.numel()))


# A tensor's update, from its global steps and another client's updates so far. Both start with zeros.
CHEATS = {
    "Zeros": lambda steps, other: 0 * steps[-1],
    "Noise": lambda steps, other: noise(other[-1]),
    "The same noise": lambda steps, other: 0.003 * fixed_noise(steps[-1]),
    "Echo, doubled": lambda steps, other: 2 * steps[-1],
    "Echo, scaled by layer": lambda steps, other: (0.5 + torch.rand(())) * steps[-1],
    "Echo of a random mix of steps": lambda steps, other: (
        sum(torch.rand(()) * step for step in steps[-4:]) / 2
    ),
    "Echo + 10% noise": lambda steps, other: steps[-1] + noise(steps[-1], 0.1),
    "Echo + 300% noise": lambda steps, other: steps[-1] + noise(steps[-1], 3),
    "Echo + the same noise": lambda steps, other: steps[-1] + 0.001 * fixed_noise(steps[-1]),
    "Echo + noise in proportion": lambda steps, other: steps[-1] * (1 + torch.randn_like(steps[-1]) / 2),
    "Echo's signs": lambda steps, other: 0.003 * steps[-1].sign(),
    "Echo, clipped": lambda steps, other: steps[-1].clamp(-steps[-1].std(), steps[-1].std()),
    "Copy, a round late": lambda steps, other: other[-2],
    "The same + 20% noise": lambda steps, other: other[-2] + noise(other[-2], 0.2),
}


def trained_with(made, cheat=None, joins=0):
    """FedAvg's rounds, in which one more client sends `cheat` from round `joins` on."""
    state, keys = made.initial, [name for name, p in made.model.named_parameters() if p.requires_grad]
    steps, other = ({key: [0 * state[key]] for key in keys} for _ in range(2))
    for round_ in range(made.training.rounds):
        sent = dict(zip(made.clients, one_round(made, state, range(len(made.clients)), round_), strict=True))
        weights = dict(zip(made.clients, made.sizes.tolist(), strict=True))
        for key in keys:
            other[key].append(sent[made.clients[0]][key] - state[key])
        if cheat and round_ >= joins:
            sent["cheat"] = state | {key: state[key] + cheat(steps[key], other[key]) for key in keys}
            weights["cheat"] = sum(weights.values()) / len(weights)
        total = sum(weights.values())
        after = {
            key: (sum(w * sent[c][key].double() for c, w in weights.items()) / total).float() for key in keys
        }
        for key in keys:
            steps[key].append(after[key] - state[key])
        yield sent, weights, (state := state | after)


def one_round(made, state, places, round_):
    start = {key: tensor[None] for key, tensor in state.items()}
    jobs = [made.job(start, [place], round_) for place in places]
    return [{key: stack[0] for key, stack in model.items()} for model in made.train(jobs, round_)]


def stopped_in(made, rounds, solos=None):
    with tempfile.TemporaryDirectory() as scratch:
        with fedworth.Recorder(Path(scratch, "run"), made.initial) as recorder:
            for client, model in (solos or {}).items():
                recorder.add_solo(client, model, rounds=made.training.rounds)
            for round_ in rounds:
                recorder.add_round(*round_)
        return stopped(fedworth.Run(Path(scratch, "run")), made.model, about_solo=bool(solos))


def federations(data, seeds, model):
    for split, rate, seed in itertools.product(["iid", "dirichlet-0.1"], [0.1, 2e-3], seeds):
        made = federate(data, split, 5, MODELS[model], Training(**USUAL | {"rate": rate}), seed=seed)
        torch.manual_seed(1000 + seed)  # not the stream that drew the initial model
        yield made


def cheats(data, seeds):
    print(f"\n| Of {4 * len(seeds)} runs | Every round | Last round only | 50 parameters | Honest stopped |")
    for name, cheat in CHEATS.items():
        found = [
            [stopped_in(made, trained_with(made, cheat, joins)) for made in federations(data, seeds, model)]
            for model, joins in [("perceptron", 0), ("perceptron", 9), ("small", 0)]
        ]
        others = sum(len(clients - {"cheat"}) for runs in found for clients in runs)
        row(name, *(sum("cheat" in clients for clients in runs) for runs in found), others)


def further(made, state, rounds, place=0):
    for round_ in range(rounds):
        (state,) = one_round(made, state, [place], 100 + round_)
    return state


# The first client's solo model, from the federation and its global models.
BORROWED = {
    "The final model": lambda made, models: models[-1],
    "The model of round 5, scaled": lambda made, models: {k: 0.9 * t for k, t in models[4].items()},
    "The final model + 30% noise": lambda made, models: {
        k: t + noise(t - made.initial[k], 0.3) for k, t in models[-1].items()
    },
    "The final model + 100% noise": lambda made, models: {
        k: t + noise(t - made.initial[k]) for k, t in models[-1].items()
    },
    "The final model, tuned for 1 round": lambda made, models: further(made, models[-1], 1),
    "The final model, tuned for 3 rounds": lambda made, models: further(made, models[-1], 3),
}


def solos(data, seeds):
    print(f"\n| Solo run, of {4 * len(seeds)} | Stopped | Honest stopped |")
    found = {name: [] for name in BORROWED}
    for made in federations(data, seeds, "perceptron"):
        rounds = list(trained_with(made))
        alone = {c: further(made, made.initial, len(rounds), place) for place, c in enumerate(made.clients)}
        for name, borrow in BORROWED.items():
            borrowed = {"client-1": borrow(made, [aggregate for *_, aggregate in rounds])}
            found[name].append(stopped_in(made, rounds, alone | borrowed))
    for name, runs in found.items():
        row(name, sum("client-1" in clients for clients in runs), sum(len(c - {"client-1"}) for c in runs))


def cost(data):
    """CPU time, as a part of the whole `value` call."""
    for clients, rounds, turnout, budget in [(10, 10, 1, None), (100, 20, 0.2, 600)]:
        made = federate(data, "iid", clients, training=Training(rounds, 1, turnout=turnout), rows=10_000)
        with tempfile.TemporaryDirectory() as scratch:
            run = made.record(Path(scratch, "run"))
            signs = seconds(warning_signs, history_of(run, made.model))
            for game in ["auto", "blend"]:
                whole = seconds(fedworth.value, run, game=game, budget=budget)
                print(f"{clients} clients, {rounds} rounds, {game}: {signs:.2f} s, {signs / whole:.0%}")


def seconds(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start


if __name__ == "__main__":
    tables = {table.__name__: table for table in (honest, cheats, solos)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--cost", metavar="DATA", help="time the audit instead, on mnist or a folder of it")
    arguments = parser.parse_args()
    if arguments.cost:
        cost(load_data(arguments.cost))
    else:
        for name in arguments.only:
            tables[name](load_data("digits"), range(arguments.seeds))
