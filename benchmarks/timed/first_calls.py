"""The whole default call on each kind of model, with ten clients and 10,000 test rows."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from models import TunedCnn, TunedTransformer, layers, resnet18

from timed import tasks
from timed.bench import times

HEADINGS = ("Model", "Without solo runs", "With solo runs", "`blend`", "`or`")
TASKS = {
    "GroupNorm CNN": tasks.cnn,
    "U-Net, Dice": tasks.unet,
    "Transformer over text, log-loss": tasks.transformer,
    "Frozen CNN, new head": partial(tasks.of_images, partial(TunedCnn, ["head"])),
    "Frozen CNN, top block trained": partial(tasks.of_images, partial(TunedCnn, ["top", "head"])),
    "Frozen transformer, top layer of four trained": partial(
        tasks.of_images, partial(TunedTransformer, ["layers.3", "head"])
    ),
    "Perceptron, 784-64-10": partial(tasks.of_images, partial(layers, 784, 64, 10), rounds=10, rows=None),
}


def rows(bench):
    for name, task in TASKS.items():
        federation, metric = task(bench.mnist, "cpu")
        lead, bare, full = (
            _timer(bench, federation, metric),
            bench.recorded(federation),
            bench.recorded(federation, solo=True),
        )
        yield name, lead(bare, "auto"), lead(full, "auto"), lead(full, "blend"), lead(bare, "or")
        if task is tasks.cnn:
            yield "The same, by `value_predictions`", "", "", lead(full, "predictions"), ""


def resnet(bench):
    federation, metric = tasks.of_images(resnet18, bench.mnist, "cpu", rounds=3, rate=0.02, rows=8000)
    yield (
        "ResNet-18, streamed",
        _timer(bench, federation, metric)(bench.recorded(federation), "auto"),
        "",
        "",
        "",
    )


def _timer(bench, federation, metric):
    torch.save((federation.model, federation.test, metric), task := bench.folder / "task.pt")

    def lead(path, way):
        command = [sys.executable, "-m", "timed.first_call", task, path, way]
        return times(float(subprocess.check_output(command, cwd=Path(__file__).parents[1])))

    return lead
