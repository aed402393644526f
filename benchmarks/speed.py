"""Every path, timed beside a plain PyTorch baseline in the same run."""

import copy
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from common import arguments, in_fresh_process, seconds
from torch import nn

import fedworth
from fedworth.architectures import perceptron
from fedworth.estimators import ESTIMATORS, Tmc
from fedworth.evaluators.metrics import METRICS, find_metric
from fedworth.games import GAMES
from fedworth.simulation import Retrain, Training, federate, load_data

SHAPES = {"784-64-10": [64], "784-256-10": [256], "784-32-10": [32], "784-128-64-10": [128, 64]}


def layers(widths):
    sizes = itertools.pairwise([784, *widths, 10])
    return nn.Sequential(
        nn.Flatten(), *[part for size in sizes for part in (nn.Linear(*size), nn.ReLU())][:-1]
    )


@torch.no_grad()
def plain_seconds(model, test, device, batch=None, models=40):
    """For one coalition: `load_state_dict` and a forward pass. Building its weights is not counted."""
    model = copy.deepcopy(model).to(device).eval()
    state, (inputs, labels) = copy.deepcopy(model.state_dict()), (part.to(device) for part in test)

    def loop():
        for _ in range(models):
            model.load_state_dict(state)
            guesses = torch.cat([model(rows).argmax(1) for rows in inputs.split(batch or len(inputs))])
            (guesses == labels).float().mean().item()

    return seconds(loop, repeats=2) / models


def value_alone(path, device):
    fedworth.value(path, device=device)


def perceptrons(data, folder, device):
    print(
        "`value`, whole call, all 1,024 coalitions of 10 clients and 10 rounds: times quicker than the plain loop"
    )
    for name, widths in SHAPES.items():
        training = Training() if widths == [64] else Training(epochs=1, rate=0.05)
        federation = federate(data, "label-noise", 10, partial(layers, widths), training, device=device)
        path = federation.record(folder / name).path
        call = partial(fedworth.value, path, federation.model, data.test, estimator="exact", device=device)
        ratios = {"or": [], "replay": []}
        for _ in range(5):  # in turns, so that both sides meet the same machine
            plain = 1024 * plain_seconds(federation.model, data.test, device, models=20)
            for game, found in ratios.items():
                found.append(plain / seconds(partial(call, game=game)))
        print(f"  {name:14}", *(f"{game} {np.median(found):.1f}x" for game, found in ratios.items()))
    path = federate(data, clients=10, training=Training(epochs=1)).record(folder / "memory").path
    print(
        f"  peak memory of a process that values one: {in_fresh_process(value_alone, path, device)[1]:.2f} GB"
    )


def cut_off(data, folder, device):
    run = federate(data, "label-noise", 10, device=device).record(folder / "cut-off")
    quick = fedworth.value(run, device=device).shares
    with patch("fedworth.evaluators.perceptron.SMALL_JOB", float("inf")):
        exact = fedworth.value(run, device=device).shares
    print(f"The cut-off basis moves a share by at most {max(abs(quick[c] - exact[c]) for c in exact):.5f}")


def options(data, folder, device):
    print("The same call with one option changed: times quicker than the plain loop over as many models")
    federation = federate(data, "dirichlet-0.5", 10, training=Training(epochs=1, rate=0.05), device=device)
    path, each = (
        federation.record(folder / "options").path,
        plain_seconds(federation.model, data.test, device),
    )
    for option, names in [("game", GAMES), ("estimator", ESTIMATORS), ("metric", list(METRICS)[:5])]:
        cells = []
        for name in names:
            call = partial(fedworth.value, path, device=device, **{option: name})
            result = call()
            models = result.evaluations * max(1, len(result.members[0].by_round))
            cells.append(f"{name} {models * each / seconds(call):.1f}x")
        print(f"  {option}: {', '.join(cells)}")


def cnn(data, folder, device):
    print(
        "The built-in CNN, 20 clients, 2,000 test rows: against permutations that load and score each model"
    )
    training = Training(rounds=5, epochs=1, batch=32, rate=0.05)
    federation = federate(data, "dirichlet-0.5", 20, "cnn", training, rows=6000, device=device)
    run, test = federation.record(folder / "cnn"), tuple(part[:2000] for part in data.test)
    each = plain_seconds(federation.model, test, device, batch=256, models=5)
    call = partial(fedworth.value, run.path, federation.model, test, budget=200, device=device)
    ours = seconds(call)
    # Errors come from a smaller test set, on which the many coalitions they need are affordable.
    game = GAMES["replay"](
        run, federation.model, tuple(part[:250] for part in test), find_metric("accuracy"), 0, device
    )
    errors_against_permutations(game, 200, ours, each)


def errors_against_permutations(game, budget, ours, each):
    def values(estimator, budget, seed):
        return np.array(list(fedworth.shapley(game, None, estimator, budget, seed).values.values()))

    truth = values("surrogate", 3000, 99)
    error = np.mean([np.square(values("surrogate", budget, seed) - truth) for seed in range(3)])
    # The variance of a mean over permutations is known from one large sample, and falls as 1 / count.
    sample = fedworth.shapley(game, estimator=Tmc(tolerance=0, change=0.5))
    variance = np.mean([(member.sampling / 1.984) ** 2 for member in sample.members])
    needed = sample.evaluations * variance / error
    print(
        f"  permutations need {needed / budget:.0f}x the coalitions to match {budget}, and {needed * each / ours:.0f}x the time"
    )
    print(f"  whole call against the plain loop over as many models: {budget * each / ours:.1f}x")


def retraining(data, folder, device):
    print("Retraining all 31 coalitions of 5 clients: times quicker than a plain PyTorch loop")
    for name, split, settings in [
        ("SGD", "iid", {}),
        ("SGD, dense inputs", "feature-noise", {}),
        ("momentum", "iid", {"momentum": 0.9}),
    ]:
        federation = federate(
            data, split, 5, training=Training(rounds=3, epochs=1, **settings), rows=12_000, device=device
        )
        plain = seconds(partial(plain_retraining, federation, device))
        ours = seconds(lambda: fedworth.shapley(Retrain(federation)))  # noqa: B023
        print(f"  {name} ({federation.trainer.name}): {plain / ours:.1f}x")


def plain_retraining(federation, device):
    training, model = federation.training, perceptron((1, 28, 28), 10).to(device)
    clients = list(
        zip(*(part.to(device).split(federation.sizes.tolist()) for part in federation.data), strict=True)
    )
    for size in range(1, 6):
        for members in itertools.combinations(clients, size):
            state = federation.initial
            for _ in range(training.rounds):
                sent = []
                for inputs, labels in members:
                    model.load_state_dict(state)
                    optimizer = torch.optim.SGD(model.parameters(), training.rate, training.momentum)
                    for rows in torch.randperm(len(labels)).split(training.batch):
                        optimizer.zero_grad()
                        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                        optimizer.step()
                    sent.append(copy.deepcopy(model.state_dict()))
                state = {key: sum(one[key] for one in sent) / size for key in state}


def commands(data, folder, device):
    print("The command line: time as a multiple of `python -c 'import torch'`")
    run, result = (
        federate(data, clients=10, training=Training(epochs=1)).record(folder / "cli").path,
        folder / "result.json",
    )

    def timed(*words):
        command = [sys.executable, *map(str, words)]
        return seconds(partial(subprocess.run, command, check=True, capture_output=True, cwd=folder), 2)

    unit = timed("-c", "import torch")
    for words in [
        ["--help"],
        ["inspect", run],
        ["value", run, "--out", result, "--overwrite", "--device", device],
        ["pay", result, "--pot", "10000"],
        ["verify", result],
        ["report", result, "--pot", "10000", "--overwrite"],
    ]:
        print(f"  {words[0]}: {timed('-m', 'fedworth', *words) / unit:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (perceptrons, cut_off, options, cnn, retraining, commands)}
    chosen = arguments(__doc__, *parts)
    mnist = load_data(chosen.data)
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen.only:
            parts[name](mnist, Path(scratch), chosen.device)
