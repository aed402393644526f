"""The whole default `value` call on models with a frozen backbone, against a plain loop over all coalitions.

Ten clients and 10,000 test rows. Each call is the first in its process.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
from common import arguments, in_fresh_process, seconds
from timed.bench import Bench, times
from torch import nn

import fedworth
from fedworth.simulation import Training, federate

CLIENTS = 10


def _block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())


class Cnn(nn.Module):
    def __init__(self, trained):
        super().__init__()
        self.backbone = nn.Sequential(_block(1, 16), nn.MaxPool2d(2), _block(16, 32), nn.MaxPool2d(2))
        self.top = _block(32, 32)
        self.head = nn.Sequential(nn.Flatten(), nn.LayerNorm(32 * 3 * 3), nn.Linear(32 * 3 * 3, 10))
        _train_only(self, trained)

    def forward(self, images):
        features = nn.functional.avg_pool2d(self.backbone(images.view(-1, 1, 28, 28)), 2)
        return self.head(features + self.top(features))


class Transformer(nn.Module):
    """Four layers over sixteen patches."""

    def __init__(self, trained, width=32):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.3 * torch.randn(16, width))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True) for _ in range(4))
        )
        self.head = nn.Linear(16 * width, 10)
        _train_only(self, trained)

    def forward(self, images):
        tokens = self.patches(images.view(-1, 1, 28, 28)).flatten(2).mT + self.places
        return self.head(self.layers(tokens).flatten(1))


def _train_only(model, names):
    model.requires_grad_(False)
    for name in names:
        model.get_submodule(name).requires_grad_()


MODELS = {
    "linear-head": partial(Cnn, ["head.2"]),
    "head": partial(Cnn, ["head"]),
    "top-block": partial(Cnn, ["top", "head"]),
    "top-layer": partial(Transformer, ["layers.3", "head"]),
}


def _first_call(name, path, device):
    torch.manual_seed(0)
    model = MODELS[name]()
    results = []
    taken = seconds(lambda: results.append(fedworth.value(path, model, device=device)))
    return taken, results[0].estimator, results[0].evaluations


def row(bench, name):
    training = Training(rounds=3, epochs=1, rate=0.05)
    federation = federate(bench.mnist, "dirichlet-0.5", CLIENTS, MODELS[name], training, rows=2000)
    plain = 2**CLIENTS * bench.plain_seconds(federation.model, federation.test, batch=256, models=1)
    (ours, estimator, count), peak = in_fresh_process(
        _first_call, name, bench.recorded(federation), bench.device
    )
    return (
        name,
        f"{plain:.0f} s",
        f"{ours:.1f} s",
        times(plain / ours),
        f"{estimator}, {count:,}",
        f"{peak:.1f} GB",
    )


if __name__ == "__main__":
    chosen = arguments(__doc__, *MODELS)
    print(
        "| Trained | Plain loop | `value` | Times quicker | Coalitions | Peak memory |\n|---|--:|--:|--:|---|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(chosen.data, Path(scratch), chosen.device)
        for name in chosen.only:
            print("|", " | ".join(row(bench, name)), "|", flush=True)
