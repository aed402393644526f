"""Every game against retraining, on tasks of different kinds: tables, images, masks and text."""

from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import torch
from common import arguments
from models import Adapted, Letters, UNet
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional

from fedworth.architectures import cnn
from fedworth.simulation import Federation, Training, load_data
from fedworth.studies.referee import WITHOUT_SOLOS, compare

SEEDS = 3
SIZES = np.array([1, 2, 4, 7])


def dealt(inputs, labels, key, test_rows, rng):
    """Four clients of unequal size, who each tend to hold their own range of `key`."""
    test, train = np.split(rng.permutation(len(labels)), [test_rows])
    ordered = train[np.argsort(scale(np.asarray(key, float))[train] + rng.normal(0, 0.7, len(train)))]
    cuts = (rng.permutation(SIZES).cumsum() / SIZES.sum() * len(train)).astype(int)[:-1]
    clients = {f"c{i}": (inputs[rows], labels[rows]) for i, rows in enumerate(np.split(ordered, cuts))}
    return clients, (inputs[test], labels[test])


def with_wrong_labels(clients, classes):
    inputs, labels = clients["c1"]
    wrong = torch.rand(labels.shape) < 0.4
    return clients | {"c1": (inputs, torch.randint_like(labels, classes).where(wrong, labels))}


def binary_loss(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs.view_as(labels), labels.float())


def table(loader):
    inputs, labels = loader(return_X_y=True)
    return torch.tensor(scale(inputs)).float(), torch.tensor(labels)


def small_images(mnist, rows, rng):
    kept = rng.permutation(len(mnist.train[1]))[:rows]
    return functional.avg_pool2d(mnist.train[0][kept], 2), mnist.train[1][kept]


def logistic(mnist, rng):
    inputs, labels = table(load_breast_cancer)
    clients, test = dealt(inputs, labels, inputs[:, 1], 250, rng)
    training = Training(rounds=15, epochs=1, batch=8, rate=0.03)
    return nn.Linear(30, 1), with_wrong_labels(clients, 2), test, training, binary_loss, "auroc"


def regression(mnist, rng):
    inputs, labels = table(load_diabetes)
    clients, test = dealt(
        inputs, torch.tensor(scale(labels.numpy())).float()[:, None], inputs[:, 2], 180, rng
    )
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 1))
    training = Training(rounds=10, epochs=1, batch=16, rate=0.005, momentum=0.9)
    return model, clients, test, training, functional.mse_loss, "r2"


def images(mnist, rng):
    inputs, labels = small_images(mnist, 2200, rng)
    clients, test = dealt(inputs, labels, rng.permutation(10)[labels], 1000, rng)
    training = Training(rounds=8, epochs=1, batch=32, rate=0.02, momentum=0.9)
    return (
        cnn((1, 14, 14), 10),
        with_wrong_labels(clients, 10),
        test,
        training,
        functional.cross_entropy,
        "accuracy",
    )


def adapters(mnist, rng):
    """A network that learned the digits 0 to 4, frozen, with low-rank adapters and a new head for all ten."""
    inputs, labels = small_images(mnist, 4400, rng)
    model = Adapted(inputs[2400:][labels[2400:] < 5], labels[2400:][labels[2400:] < 5])
    clients, test = dealt(inputs[:2400], labels[:2400], rng.permutation(10)[labels[:2400]], 1000, rng)
    training = Training(rounds=10, epochs=1, batch=32, rate=0.01, optimizer="adam")
    return model, clients, test, training, functional.cross_entropy, "accuracy"


def masks(mnist, rng):
    strokes, digits = small_images(mnist, 620, rng)
    noisy, outlines = strokes + 0.4 * torch.randn_like(strokes), (strokes > 0.4).float()
    clients, test = dealt(noisy, outlines, digits, 200, rng)
    clients["c1"] = clients["c1"][0], clients["c1"][1].roll(1, -1)  # this one's outlines are a pixel off
    return (
        UNet(),
        clients,
        test,
        Training(rounds=8, epochs=1, batch=16, rate=0.01, optimizer="adam"),
        binary_loss,
        "dice",
    )


def text(mnist, rng):
    """The next letter of Python's documentation, from a small transformer."""
    codes = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
    places = np.sort(rng.choice(len(codes) // 25, 900, replace=False))
    lines = torch.tensor(codes[: len(codes) // 25 * 25].reshape(-1, 25)[places]).long()
    clients, test = dealt(lines[:, :-1], lines[:, 1:], places, 200, rng)
    training = Training(rounds=8, epochs=1, batch=32, rate=0.01, optimizer="adam")
    return Letters(24), clients, test, training, lambda o, y: functional.cross_entropy(o.mT, y), "log-loss"


def errors(task, mnist, seed, device):
    torch.manual_seed(seed)
    *parts, loss, metric = task(mnist, np.random.default_rng(seed))
    return compare(Federation(*parts, seed=seed, loss=loss, device=device), metric=metric)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (logistic, regression, images, adapters, masks, text)}
    chosen = arguments(__doc__, *tasks)
    data, found = load_data(chosen.data), {}
    for name in chosen.only:
        runs = pd.concat([errors(tasks[name], data, seed, chosen.device) for seed in range(SEEDS)])
        found[name] = 100 * runs.groupby("method", sort=False).mean()
    found["mean"] = sum(found.values()) / len(found)
    for column in ("misallocated", "covered", "margin"):
        figures = pd.DataFrame({name: means[column] for name, means in found.items()}).T
        figures = figures if column == "misallocated" else figures[["replay", "blend", WITHOUT_SOLOS, "or"]]
        print(f"\n{column}, %\n{figures.round(1).to_string()}")
