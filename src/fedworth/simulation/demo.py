"""A small federation that shows what the values mean."""

import numpy as np
import torch

from fedworth.architectures import perceptron
from fedworth.run.arithmetic import seeded
from fedworth.simulation.datasets import load_data
from fedworth.simulation.federation import Federation
from fedworth.simulation.splits import corrupt_labels
from fedworth.simulation.training import Training

MEMBERS = {
    "north": "ordinary data",
    "south": "ordinary data",
    "specialist": "has all the 8s and 9s",
    "noisy": "70% of its labels are wrong",
    "free-rider": "trains nothing",
}


def demo_federation() -> Federation:
    data, rng = load_data("digits"), np.random.default_rng(0)
    inputs, labels = data.train
    owners = torch.from_numpy(rng.integers(len(MEMBERS), size=len(labels)))
    owners[labels >= 8] = list(MEMBERS).index("specialist")
    held = {name: (inputs[owners == place], labels[owners == place]) for place, name in enumerate(MEMBERS)}
    held["noisy"] = held["noisy"][0], corrupt_labels(held["noisy"][1], 0.7, 8, rng)
    with seeded(torch.device("cpu"), 0):
        model = perceptron(inputs.shape[1:], data.classes)
    return Federation(
        model,
        held,
        data.test,
        Training(rounds=10, epochs=5, batch=32, rate=0.1),
        free_riders=["free-rider"],
        device="cpu",
        about={"model": "perceptron", "classes": data.classes},
    )
