"""What streaming a run from disk costs, over the same run in memory. Needs 3 GB of disk and of memory.

The clients' updates are made up, since what they are does not change the work.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import in_fresh_process
from models import group_norm_cnn, layers, resnet18

import fedworth
from fedworth.run.servers import as_rule
from fedworth.updates import matrix


def perceptron():
    return layers(784, 64, 10)


# The model, clients, rounds and test rows.
RUNS = {
    "perceptron": (perceptron, 10, 10, 10_000),
    "cnn": (group_norm_cnn, 6, 6, 200),
    "resnet": (resnet18, 5, 4, 32),
}
GAMES = ("replay", "or", "mr")
SERVERS = ("fedavgm,momentum=0.9", "fedadam,rate=0.001")


def record(path, build, clients, rounds, server="fedavg"):
    """Each client steps towards a model of its own, with some noise."""
    torch.manual_seed(0)
    rule, memory, model = as_rule(server), {}, build()
    state = {key: tensor.detach() for key, tensor in model.named_parameters()}
    noise = {key: 0.01 * torch.randn_like(tensor) for key, tensor in state.items()}

    def noisy(key, shift):
        return noise[key].flatten().roll(shift).view_as(noise[key])

    goal = {key: tensor + noisy(key, 0) for key, tensor in state.items()}
    with fedworth.Recorder(path, model.state_dict(), server=rule) as recorder:
        for round_ in range(rounds):
            sent = {
                f"client-{client}": {
                    key: tensor.lerp(goal[key] + noisy(key, client) + noisy(key, client * (20 + round_)), 0.2)
                    for key, tensor in state.items()
                }
                for client in range(1, clients + 1)
            }
            for key, tensor in state.items():
                mean = sum(own[key] for own in sent.values()) / clients
                step, memory[key] = rule.step(mean - tensor, memory.get(key), round_)
                state[key] = mean if rule.is_plain else tensor + step
            recorder.add_round(sent, dict.fromkeys(sent, 1), state)
    return path


def valued(path, build, rows, game, streamed):
    """The seconds of a whole `value` call, and how often Python opened the run's files."""
    # As for a run that is twenty times too large, whose small parts still fit.
    size = sum(file.stat().st_size for file in path.iterdir())
    matrix.IN_MEMORY_BYTES = size // 20 if streamed else 2**40
    torch.manual_seed(0)
    model, test, opened = build(), (torch.rand(rows, 1, 28, 28), torch.randint(10, (rows,))), []
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    start = time.perf_counter()
    fedworth.value(path, model, test, game=game, device="cpu")
    return time.perf_counter() - start, sum(name.startswith(str(path)) for name in opened)


def compare(name, path, build, rows, game):
    ((held, _), held_peak), ((streamed, _), peak) = (
        in_fresh_process(valued, path, build, rows, game, streamed) for streamed in (False, True)
    )
    print(
        f"{name}, {game}: {streamed / held:.2f} times the {held:.2f} s in memory, "
        f"in {peak:.2f} GB against {held_peak:.2f}",
        flush=True,
    )


def ratios(name, folder):
    build, clients, rounds, rows = RUNS[name]
    path = record(folder / name, build, clients, rounds)
    for game in GAMES:
        compare(name, path, build, rows, game)


def servers(folder):
    for number, server in enumerate(SERVERS):
        for name, build, clients, rows in [
            ("perceptron", perceptron, 8, 10_000),
            ("resnet", resnet18, 3, 32),
        ]:
            path = record(folder / f"{name}-{number}", build, clients, 3, server)
            compare(f"{name} under {server}", path, build, rows, "replay")


def opens(folder):
    for rounds in (10, 20, 40):
        path = record(folder / f"opens-{rounds}", perceptron, 4, rounds)
        (_, count), _ = in_fresh_process(valued, path, perceptron, 100, "mr", True)
        print(f"mr over {rounds} rounds: {count} opens, {count / rounds:.1f} for each", flush=True)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["fedworth.valuation"])
    parts = [*RUNS, "servers", "opens"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            if part in RUNS:
                ratios(part, Path(scratch))
            else:
                {"servers": servers, "opens": opens}[part](Path(scratch))
