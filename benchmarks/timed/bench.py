"""The inputs, and the plain loop that valuing is held against."""

import copy
import tempfile
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import torch
from common import seconds

import fedworth
from fedworth.simulation import Training, federate, load_data


class Bench:
    def __init__(self, source, folder, device):
        self.source, self.folder, self.device = source, folder, device

    @cached_property
    def mnist(self):
        return load_data(self.source)

    def small(self, model="perceptron"):
        training = Training(rounds=5, epochs=2, rate=0.1)
        return federate("digits", "dirichlet-0.5", 6, model, training, device=self.device)

    def large(self, model="perceptron"):
        training = Training(epochs=1, rate=0.05)
        return federate(self.mnist, "dirichlet-0.5", 10, model, training, device=self.device)

    def recorded(self, federation, solo=False):
        return federation.record(Path(tempfile.mkdtemp(dir=self.folder)), solo=solo).path

    @torch.no_grad()
    def plain_seconds(self, model, test, models=20):
        """For one coalition: `load_state_dict`, a forward pass and a comparison with the labels.

        Reading the run, building the coalition's weights and any harder metric are left out.
        """
        model = copy.deepcopy(model).to(self.device).eval()
        state, (inputs, labels) = copy.deepcopy(model.state_dict()), (part.to(self.device) for part in test)

        def loop():
            for _ in range(models):
                model.load_state_dict(state)
                outputs = model(inputs)
                (outputs.argmax(1) == labels.view(len(labels), -1)[:, 0]).float().mean().item()

        return seconds(loop, repeats=2) / models

    def lead(self, federation, path, turns=3, **options):
        """The plain loop's time for as many models, over that of a whole `value` call."""
        call = partial(fedworth.value, path, federation.model, federation.test, device=self.device, **options)
        result = call()
        models = result.evaluations * max(1, len(result.members[0].by_round))
        # In turns, so that both sides meet the same machine.
        ratios = [
            models * self.plain_seconds(federation.model, federation.test) / seconds(call)
            for _ in range(turns)
        ]
        return times(median(ratios))


def times(ratio):
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.2g}x"
