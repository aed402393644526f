"""Retraining all 31 coalitions of 5 clients."""

import copy
import itertools
from functools import partial

import torch
from common import seconds
from torch import nn

import fedworth
from fedworth.simulation import Retrain, Training, federate
from timed.bench import times


def rows(bench):
    for name, split, momentum in [
        ("SGD", "iid", 0),
        ("SGD on dense inputs", "feature-noise", 0),
        ("momentum", "iid", 0.9),
    ]:
        training, cells = Training(rounds=3, epochs=1, momentum=momentum), []
        for data, count in [("digits", None), (bench.mnist, 12_000)]:
            federation = federate(data, split, 5, training=training, rows=count, device=bench.device)
            plain, ours = (seconds(partial(way, federation), repeats=2) for way in (_plain, _ours))
            cells.append(times(plain / ours))
        yield f"`retrain`, {name}", "Times quicker than a plain training loop", *cells


def _ours(federation):
    fedworth.shapley(Retrain(federation))


def _plain(federation):
    training, model = federation.training, copy.deepcopy(federation.model).to(federation.device)
    parts = (part.to(federation.device).split(federation.sizes.tolist()) for part in federation.data)
    clients = list(zip(*parts, strict=True))
    for size in range(1, 6):
        for members in itertools.combinations(clients, size):
            state = federation.initial
            for _ in range(training.rounds):
                sent = []
                for inputs, labels in members:
                    model.load_state_dict(state)
                    optimizer = torch.optim.SGD(model.parameters(), training.rate, training.momentum)
                    for batch in torch.randperm(len(labels)).split(training.batch):
                        optimizer.zero_grad()
                        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                        optimizer.step()
                    sent.append(copy.deepcopy(model.state_dict()))
                state = {key: sum(one[key] for one in sent) / size for key in state}
