"""Small federations, trained and scored the plain way, with none of the package's own training."""

import copy
import itertools
import math
from dataclasses import dataclass

import torch
from torch import nn

import fedworth
from fedworth.results.options import ModelOptions
from fedworth.scoring.setup import ScoringInputs
from fedworth.valuation import make_game

FEATURES, CLASSES = 20, 4


def blobs(rows, seed, classes=CLASSES):
    centres = torch.randn(classes, FEATURES, generator=torch.Generator().manual_seed(99)) * 0.6
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (rows,), generator=generator)
    return centres[labels] + torch.randn(rows, FEATURES, generator=generator), labels


TEST = blobs(400, seed=1000)


def perceptron(hidden=16, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(FEATURES, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def mean(models, weights):
    total = sum(weights[client] for client in models)
    first = next(iter(models.values()))
    return {
        key: (sum(models[c][key].double() * weights[c] for c in models) / total).to(first[key].dtype)
        for key in first
    }


@dataclass
class Trained:
    model: nn.Module
    initial: dict
    rounds: list  # of (models, weights, aggregate)

    def record(self, path):
        with fedworth.Recorder(path, initial=self.initial) as recorder:
            for round_ in self.rounds:
                recorder.add_round(*round_)
        return path

    def accuracy(self, state, test=TEST):
        model = copy.deepcopy(self.model).eval()
        model.load_state_dict(state)
        with torch.no_grad():
            return (model(test[0]).argmax(1) == test[1]).double().mean().item()


def train(
    model, clients="abcd", rounds=4, present=None, cheats=None, data=None, loss=nn.functional.cross_entropy
):
    """FedAvg. `cheats` maps a client to what it sends, as a function of the global state dict."""
    data = data or {client: skewed(place) for place, client in enumerate(clients)}
    initial, local = snapshot(model), copy.deepcopy(model).train()
    state, history = initial, []
    for round_ in range(rounds):
        models = {}
        for client in (c for c in data if present is None or present(c, round_)):
            local.load_state_dict(state)
            optimizer = torch.optim.SGD([p for p in local.parameters() if p.requires_grad], 0.1)
            for inputs, labels in zip(*(part.split(20) for part in data[client]), strict=True):
                optimizer.zero_grad()
                loss(local(inputs), labels).backward()
                optimizer.step()
            models[client] = cheats[client](state) if client in (cheats or {}) else snapshot(local)
        weights = {client: len(data[client][1]) for client in models}
        state = mean(models, weights) if models else state
        history.append((models, weights, state))
    return Trained(model, initial, history)


def game(
    run, model, test=TEST, name="replay", metric="accuracy", baseline="initial", device="auto", **options
):
    inputs = ScoringInputs(model, test, metric=metric, device=device, options=ModelOptions.of(**options))
    return make_game(run if isinstance(run, fedworth.Run) else fedworth.Run(run), inputs, name, baseline)


def skewed(place):
    """Each client has a size of its own, and little of one class."""
    inputs, labels = blobs(400, seed=place)
    kept = (
        ((labels != place % CLASSES) | (torch.arange(400) % 8 == 0))
        .nonzero()
        .flatten()[: 120 + 20 * (place % 5)]
    )
    return inputs[kept], labels[kept]


def shapley_by_permutations(utility, clients):
    """The mean marginal contribution over every order."""
    table = {
        frozenset(members): utility(set(members))
        for size in range(len(clients) + 1)
        for members in itertools.combinations(clients, size)
    }
    values = dict.fromkeys(clients, 0.0)
    for order in itertools.permutations(clients):
        for place, client in enumerate(order):
            gain = table[frozenset(order[: place + 1])] - table[frozenset(order[:place])]
            values[client] += gain / math.factorial(len(clients))
    return values
