"""Ways to deal a training set out to clients. docs/simulation.md describes each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from fedworth.errors import FedworthError, choose
from fedworth.estimators import Floats
from fedworth.simulation.datasets import Examples

# [clients, classes]: each class is dealt out in proportion to its column.
Holdings = Callable[[int, int, Generator], Floats]
PAPER_CLIENTS = 5


def _even(clients: int, classes: int, _: Generator) -> Floats:
    return np.ones((clients, classes))


def _label_skew(clients: int, classes: int, _: Generator) -> Floats:
    """Four fifths of each class go to its owners."""
    client, label = np.ogrid[:clients, :classes]
    owns = label * clients // classes == client if clients <= classes else client % classes == label
    holdings: Floats = np.where(owns, 0.8 / owns.sum(0), 0.2 / np.maximum((~owns).sum(0), 1))
    return holdings


def _size_skew(clients: int, classes: int, _: Generator) -> Floats:
    return np.outer(np.linspace(2, 6, clients), np.ones(classes))


def _dirichlet(alpha: float, clients: int, classes: int, rng: Generator) -> Floats:
    return rng.dirichlet(np.full(clients, alpha), classes).T


def _shards(clients: int, classes: int, rng: Generator) -> Floats:
    """Two shards each, of the data sorted by class (McMahan et al. 2017)."""
    edges, labels = np.linspace(0, classes, 2 * clients + 1)[:, None], np.arange(classes)
    overlap = (np.minimum(edges[1:], labels + 1) - np.maximum(edges[:-1], labels)).clip(0)
    holdings: Floats = rng.permutation(overlap).reshape(clients, 2, classes).sum(1)
    return holdings


def _unique_classes(clients: int, classes: int, rng: Generator) -> Floats:
    """The first client alone has three tenths of the classes."""
    holdings = np.ones((clients, classes))
    holdings[1:, rng.choice(classes, math.ceil(0.3 * classes), replace=False)] = 0
    return holdings


@dataclass(frozen=True)
class Split:
    holdings: Holdings = _even
    # Noise rises evenly from none at the first client to this at the last.
    wrong_labels: float = 0
    feature_noise: float = 0
    last_flips_labels: bool = False
    last_rides_free: bool = False


PAPER_SPLITS = {
    "iid": Split(),
    "label-skew": Split(_label_skew),
    "size-skew": Split(_size_skew),
    "label-noise": Split(wrong_labels=0.2),
    "feature-noise": Split(feature_noise=0.8),
}
HARD_SPLITS = {
    "dirichlet-0.1": Split(partial(_dirichlet, 0.1)),
    "dirichlet-0.5": Split(partial(_dirichlet, 0.5)),
    "shards": Split(_shards),
    "heavy-noise": Split(wrong_labels=0.9),
    "unique-classes": Split(_unique_classes),
    "label-flipper": Split(last_flips_labels=True),
    "free-rider": Split(last_rides_free=True),
}


def find_split(name: str) -> Split:
    kind, _, alpha = str(name).lower().partition("-")
    if kind == "dirichlet" and alpha.replace(".", "", 1).isdecimal() and float(alpha) > 0:
        return Split(partial(_dirichlet, float(alpha)))
    return choose("split", name, PAPER_SPLITS | HARD_SPLITS)


def deal(split: Split, train: Examples, clients: int, rng: Generator) -> list[Examples]:
    inputs, labels = train
    if clients > len(labels):
        raise FedworthError(f"There are more clients ({clients:,}) than training rows ({len(labels):,}).")
    # The paper makes ten clients by halving its five.
    groups = PAPER_CLIENTS if split in PAPER_SPLITS.values() and clients % PAPER_CLIENTS == 0 else clients
    classes = int(labels.max()) + 1
    dealt = _deal_rows(labels.numpy(), split.holdings(groups, classes, rng), rng)
    parts = [part for rows in dealt for part in np.array_split(rng.permutation(rows), clients // groups)]
    for client in range(clients):
        if not len(parts[client]):
            largest = max(range(clients), key=lambda other: len(parts[other]))
            parts[client], parts[largest] = parts[largest][:1], parts[largest][1:]

    examples = []
    for client, rows in enumerate(parts):
        level = client // (clients // groups) / max(1, groups - 1)
        x, y = inputs[rows], corrupt_labels(labels[rows], level * split.wrong_labels, classes, rng)
        if split.feature_noise and level:
            x = x + level * split.feature_noise * torch.from_numpy(rng.standard_normal(x.shape, np.float32))
        if split.last_flips_labels and client == clients - 1:
            y = (y + 1) % classes
        examples.append((x, y))
    return examples


def corrupt_labels(labels: torch.Tensor, part: float, classes: int, rng: Generator) -> torch.Tensor:
    """Change `part` of the labels, each to another class at random."""
    changed = labels.clone()
    rows = rng.permutation(len(labels))[: round(part * len(labels))]
    changed[rows] = (labels[rows] + torch.from_numpy(rng.integers(1, max(2, classes), len(rows)))) % classes
    return changed


def _deal_rows(labels: NDArray[np.int64], holdings: Floats, rng: Generator) -> list[NDArray[np.intp]]:
    dealt: list[list[NDArray[np.intp]]] = [[] for _ in holdings]
    owed = np.zeros(len(holdings))  # fractions of a row, carried from class to class
    for label, column in enumerate(holdings.T):
        rows = rng.permutation(np.flatnonzero(labels == label))
        due = len(rows) * column / column.sum()
        counts = np.floor(due + 1e-9).astype(int)
        owed += due - counts
        lucky = np.argsort(np.where(column > 0, -owed, np.inf), kind="stable")[: len(rows) - counts.sum()]
        counts[lucky] += 1
        owed[lucky] -= 1
        for held, part in zip(dealt, np.split(rows, counts.cumsum()[:-1]), strict=True):
            held.append(part)
    return [np.concatenate(held) for held in dealt]
