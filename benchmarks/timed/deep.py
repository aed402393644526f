"""Convolutional networks with 20 clients, against permutations that load and score each model."""

from functools import partial

import numpy as np
from common import seconds
from models import resnet18

import fedworth
from fedworth.estimators import Tmc
from fedworth.scoring.setup import ScoringInputs
from fedworth.simulation import Training, federate
from fedworth.valuation import make_game
from timed.bench import times
from timed.valuing import LEAD

BUDGET = 150


def cnn(bench):
    return _rows(bench, "BatchNorm CNN", "cnn", rounds=5, epochs=1, rate=0.05)


def resnet(bench):
    return _rows(bench, "ResNet-18", resnet18, rounds=3, epochs=3, rate=0.02)


def _rows(bench, name, model, **settings):
    training = Training(batch=36, **settings)
    federation = federate(bench.mnist, "dirichlet-0.5", 20, model, training, rows=6000, device=bench.device)
    path, test = bench.recorded(federation), tuple(part[:2000] for part in federation.test)
    each = bench.plain_seconds(federation.model, test, batch=256, models=3)
    ours = seconds(partial(fedworth.value, path, federation.model, test, budget=BUDGET, device=bench.device))
    yield name, LEAD, "", times(BUDGET * each / ours)

    # Errors come from a smaller test set, on which the many coalitions that they need are affordable.
    few = tuple(part[:200] for part in test)
    game = make_game(fedworth.Run(path), ScoringInputs(federation.model, few, device=bench.device))
    nobody, everyone = game(np.array([[False] * 20, [True] * 20]))
    yield name, "Accuracy before and after training", "", f"{nobody:.2f}, {everyone:.2f}"
    truth = _values(game, 5 * BUDGET, seed=99)
    error = np.mean([np.square(_values(game, BUDGET, seed) - truth) for seed in range(2)])
    # The variance of a mean over permutations is known from one sample, and falls as 1 / count.
    sample = fedworth.shapley(
        game, estimator=Tmc(tolerance=0, change=0.9, least_permutations=30, together=30)
    )
    variance = np.mean([(member.sampling / 2.045) ** 2 for member in sample.members])  # Student's t for 30
    needed = sample.evaluations * variance / error
    yield name, "Times sooner than permutations to the same error", "", times(needed * each / ours)


def _values(game, budget, seed):
    return np.array(list(fedworth.shapley(game, None, "surrogate", budget, seed).values.values()))
