"""`add_round` against safetensors' `save_file` and an `fsync` of the same tensors."""

import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from common import seconds
from safetensors.torch import save_file

import fedworth

# The tensors in a model and the numbers in each, for the small input and the large.
MODELS = {5: [(4, 12_500), (120, 97_500)], 100: [(4, 1250), (4, 50_000)]}


def rows(bench):
    for clients, sizes in MODELS.items():
        cells = []
        for tensors, numbers in sizes:
            with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
                ratio = median(_ratios(Path(scratch), clients, tensors, numbers))
            cells.append(f"{ratio:.1f} ({(clients + 1) * tensors * numbers * 4 / 1e6:.0f} MB)")
        yield f"`add_round`, {clients} clients", "Time over a plain write of the round", *cells


def _ratios(folder, clients, tensors, numbers):
    """The two take turns, so that both meet the same load."""
    models = {f"c{c}": {f"w{t}": torch.randn(numbers) for t in range(tensors)} for c in range(clients + 1)}
    *sent, (_, aggregate) = models.items()
    with fedworth.Recorder(folder / "run", aggregate) as recorder:
        for turn in range(21):
            jobs = {
                "plain": partial(_plain, folder / f"plain-{turn}", models),
                "ours": partial(recorder.add_round, dict(sent), {name: 1 for name, _ in sent}, aggregate),
            }
            taken = {name: seconds(jobs[name]) for name in sorted(jobs, reverse=turn % 2)}
            yield taken["ours"] / taken["plain"]


def _plain(path, models):
    save_file({f"{name}/{key}": t for name, model in models.items() for key, t in model.items()}, path)
    with path.open("rb+") as file:
        os.fsync(file.fileno())
