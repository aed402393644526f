"""Time `add_round` against a plain write and flush of the same tensors.

python benchmarks/recording.py FOLDER

FOLDER is on the disk to be measured. Nothing is left in it.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import fedworth

CASES = [  # name, clients, tensors in a model, numbers in each
    ("small perceptron", 5, 4, 12_500),
    ("small CNN", 10, 10, 100_000),
    ("ResNet-18's size", 5, 120, 97_500),
    ("100 clients", 100, 4, 50_000),
]


def plain(path, models):
    save_file({f"{name}/{key}": t for name, model in models.items() for key, t in model.items()}, path)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def ratios(folder, clients, tensors, numbers, repeats):
    """The two take turns, so that both meet the same load."""
    models = {f"c{c}": {f"w{t}": torch.randn(numbers) for t in range(tensors)} for c in range(clients + 1)}
    *sent, (_, aggregate) = models.items()
    with fedworth.Recorder(folder / "run", aggregate) as recorder:
        for repeat in range(repeats):
            jobs = {
                "plain": (plain, folder / f"plain-{repeat}", models),
                "ours": (recorder.add_round, dict(sent), {name: 1 for name, _ in sent}, aggregate),
            }
            taken = {name: seconds(*jobs[name]) for name in sorted(jobs, reverse=repeat % 2)}
            yield taken["ours"] / taken["plain"], taken["plain"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=21)
    options = parser.parse_args()
    print(f"SHA-256 runs at {100 / min(seconds(hashlib.sha256, bytes(10**8)) for _ in range(3)):.0f} MB/s.")
    print(f"{'case':18} {'MB a round':>10} {'plain MB/s':>10} {'ratio':>6}  quartiles")
    for name, clients, tensors, numbers in CASES:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            found, times = zip(
                *ratios(Path(scratch), clients, tensors, numbers, options.repeats), strict=True
            )
        size, (low, middle, high) = (clients + 1) * tensors * numbers * 4 / 1e6, statistics.quantiles(found)
        speed = size / statistics.median(times)
        print(f"{name:18} {size:10.1f} {speed:10.0f} {middle:6.2f}  {low:.2f} to {high:.2f}")
