"""Valuing and retraining on one GPU, in seconds, beside a plain loop on the same card.

Each call is timed in a process of its own, after the plain loop has started CUDA there.
"""

import copy
import multiprocessing
import tempfile
from functools import partial

import torch
from common import arguments, in_fresh_process, seconds
from timed import tasks

from fedworth import shapley, value
from fedworth.simulation import Retrain, Training, federate, load_data

DEVICE = "cuda"


def cnn(mnist):
    return _with_and_without_solo_runs("GroupNorm CNN", *tasks.cnn(mnist, DEVICE))


def transformer(mnist):
    return _with_and_without_solo_runs("Transformer", *tasks.transformer(mnist, DEVICE))


def perceptron(mnist):
    federation = federate(mnist, "dirichlet-0.5", 16, training=Training(epochs=1, rate=0.05), device=DEVICE)
    yield _row("784-64-10, 16 clients, `exact`", federation, solo=False, estimator="exact")


def retraining(mnist):
    federation = federate(mnist, "iid", 10, device=DEVICE)
    taken = seconds(lambda: shapley(Retrain(federation), estimator="exact"))
    yield "Retraining the paper's 10 clients", "1,024", f"{taken:.1f}", "", "", ""


def _with_and_without_solo_runs(name, federation, metric):
    for solo in (False, True):
        yield _row(f"{name}, 10 clients" + ", solo runs" * solo, federation, solo, metric=metric)


def _row(label, federation, solo, **options):
    with tempfile.TemporaryDirectory() as folder:
        federation.record(folder, solo=solo)
        (each, *calls), _ = in_fresh_process(_timed, folder, federation.model, federation.test, options)
    coalitions = 2 ** len(federation.clients)
    plain = coalitions * each
    leads = ", ".join(f"{plain / call:.1f}x" for call in calls)
    return label, f"{coalitions:,}", *(f"{call:.2f}" for call in calls), f"{plain:.1f}", leads


def _timed(folder, model, test, options):
    call = partial(value, folder, model, test, device=DEVICE, **options)
    return _plain_seconds(model, test), seconds(call), seconds(call, repeats=2)


@torch.no_grad()
def _plain_seconds(model, test, models=50):
    """For one coalition: load weights that are on the card, and score all rows in one batch."""
    model = copy.deepcopy(model).to(DEVICE).eval()
    state, (inputs, labels) = copy.deepcopy(model.state_dict()), (part.to(DEVICE) for part in test)

    def loop():
        for _ in range(models):
            model.load_state_dict(state)
            (model(inputs).argmax(-1) == labels).float().mean().item()

    return seconds(loop, repeats=2) / models


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cnn, transformer, perceptron, retraining)}
    chosen = arguments(__doc__, *parts)
    multiprocessing.set_forkserver_preload(["fedworth.valuation"])
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print("| Job | Coalitions | First call, s | Again, s | Plain loop, s | Leads |\n" + "|---" * 6 + "|")
    data = load_data(chosen.data)
    for name in chosen.only:
        for cells in parts[name](data):
            print("|", " | ".join(cells), "|", flush=True)
