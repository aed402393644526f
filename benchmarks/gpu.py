"""Valuing and retraining on one GPU, in seconds, beside a plain loop on the same card."""

import copy
import tempfile
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from common import arguments, seconds
from models import Letters, group_norm_cnn
from torch.nn import functional

import fedworth
from fedworth.simulation import Federation, Retrain, Training, federate, load_data

TEST_ROWS = 10_000


def cnn(mnist):
    training = Training(rounds=5, epochs=1, rate=0.05)
    federation = federate(mnist, "dirichlet-0.5", 10, group_norm_cnn, training, rows=12_000)
    yield from _valued("GroupNorm CNN", federation)


def transformer(mnist):
    """The next letter of Python's documentation. Each client has a part of it, of its own size."""
    codes = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
    lines = torch.tensor(codes).long().unfold(0, 25, 17)
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))
    sizes = [150 * (2 + place) for place in range(10)]
    test, *parts = order[:TEST_ROWS], *order[TEST_ROWS:][: sum(sizes)].sort().values.split(sizes)
    torch.manual_seed(0)
    federation = Federation(
        Letters(24),
        {place: (lines[rows, :-1], lines[rows, 1:]) for place, rows in enumerate(parts)},
        (lines[test, :-1], lines[test, 1:]),
        Training(rounds=5, epochs=1, rate=0.01, optimizer="adam"),
        loss=lambda outputs, labels: functional.cross_entropy(outputs.mT, labels),
    )
    yield from _valued("Transformer", federation)


def perceptrons(mnist):
    federation = federate(mnist, "dirichlet-0.5", 16, training=Training(epochs=1, rate=0.05))
    with tempfile.TemporaryDirectory() as folder:
        federation.record(folder, solo=False)
        for game in ("replay", "or"):
            yield _row(f"784-64-10, 16 clients, `{game}`", federation, folder, game=game, estimator="exact")


def retraining(mnist):
    federation = federate(mnist, "iid", 10)
    taken = seconds(lambda: fedworth.shapley(Retrain(federation), estimator="exact"))
    yield "Retraining the paper's 10 clients", "1,024", f"{taken:.1f}", "", "", ""


def _valued(name, federation):
    for solo in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            federation.record(folder, solo=solo)
            yield _row(f"{name}, 10 clients" + ", solo runs" * solo, federation, folder)


def _row(label, federation, path, **options):
    call = partial(fedworth.value, path, federation.model, federation.test, **options)
    first, again, coalitions = seconds(call), seconds(call, repeats=2), 2 ** len(federation.clients)
    plain = coalitions * _plain_seconds(federation)
    return label, f"{coalitions:,}", f"{first:.2f}", f"{again:.2f}", f"{plain:.1f}", f"{plain / again:.1f}x"


@torch.no_grad()
def _plain_seconds(federation, models=50):
    """For one coalition: load weights that are on the card, and score all rows in one batch."""
    model = copy.deepcopy(federation.model).to(federation.device).eval()
    state = copy.deepcopy(model.state_dict())
    inputs, labels = (part.to(federation.device) for part in federation.test)

    def loop():
        for _ in range(models):
            model.load_state_dict(state)
            (model(inputs).argmax(-1) == labels).float().mean().item()

    return seconds(loop, repeats=2) / models


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cnn, transformer, perceptrons, retraining)}
    chosen = arguments(__doc__, *parts)
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print("| Job | Coalitions | First call, s | Again, s | Plain loop, s | Lead |\n" + "|---" * 6 + "|")
    data = load_data(chosen.data)
    for name in chosen.only:
        for cells in parts[name](data):
            print("|", " | ".join(cells), "|", flush=True)
