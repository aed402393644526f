"""`value` on perceptrons: each shape, game, estimator, metric and evaluator."""

from functools import partial
from unittest.mock import patch

from common import in_fresh_process
from models import layers
from torch import nn

import fedworth
from fedworth.estimators import ESTIMATORS
from fedworth.scoring.metrics import METRICS
from fedworth.simulation import Federation, Training, federate

LEAD = "Times quicker than the plain loop"
REGRESSION = ("r2", "squared-error", "absolute-error")


def shapes(bench):
    for hidden in ([64], [256], [32], [128, 64], []):
        federations = (
            bench.small(partial(layers, 64, *hidden, 10)),
            bench.large(partial(layers, 784, *hidden, 10)),
        )
        cases = [(federation, bench.recorded(federation)) for federation in federations]
        name = f"hidden layers {', '.join(map(str, hidden))}" if hidden else "no hidden layer"
        for game in ("replay", "or"):
            yield (
                f"`{game}`, {name}",
                LEAD,
                *(bench.lead(*case, turns=5, game=game, estimator="exact") for case in cases),
            )
    path = bench.recorded(bench.large())
    yield "`replay`", "Peak memory", "", f"{in_fresh_process(_shares, path, bench.device)[1]:.1f} GB"
    quick = _shares(path, bench.device)
    with patch("fedworth.scoring.perceptron.scorer.SMALL_JOB", float("inf")):
        moved = max(abs(share - quick[client]) for client, share in _shares(path, bench.device).items())
    yield "The cut-off basis", "The most that a share moves", "", f"{moved:.5f}"


def _shares(path, device):
    return fedworth.value(path, device=device).shares


def options(bench):
    classifiers = bench.small(), bench.large()
    cases, regressions = (
        [(federation, bench.recorded(federation)) for federation in pair]
        for pair in (classifiers, map(_as_regression, classifiers))
    )
    for option, names in [
        ("game", ["mr", "gtg"]),
        ("estimator", ESTIMATORS.keys() - {"exact"}),
        ("metric", METRICS.keys() - {"accuracy", "dice", "iou", "c-index"}),
    ]:
        for name in sorted(names):
            chosen = regressions if name in REGRESSION else cases
            yield f"The {option} `{name}`", LEAD, *(bench.lead(*case, **{option: name}) for case in chosen)
    solos = [(federation, bench.recorded(federation, solo=True)) for federation in classifiers]
    for game in ("replay", "blend"):
        yield f"`{game}` with solo runs", LEAD, *(bench.lead(*case, game=game) for case in solos)
    with patch("fedworth.scoring.perceptron.scorer.trace_perceptron", lambda *_: None):
        yield "The general scorer", LEAD, *(bench.lead(*case, turns=1) for case in cases)
    crowd = federate(
        bench.mnist, "dirichlet-0.5", 30, training=Training(epochs=1, rate=0.1), device=bench.device
    )
    yield "30 clients, default settings", LEAD, "", bench.lead(crowd, bench.recorded(crowd), turns=1)


def _as_regression(federation):
    """The same clients, predicting the digit as a number."""

    def numeric(inputs, labels):
        return inputs, labels[:, None] / 9

    held = zip(*(part.split(federation.sizes.tolist()) for part in federation.data), strict=True)
    return Federation(
        layers(federation.test[0][0].numel(), 64, 1),
        {client: numeric(*data) for client, data in zip(federation.clients, held, strict=True)},
        numeric(*federation.test),
        Training(rounds=federation.training.rounds, epochs=1, rate=0.02),
        loss=nn.functional.mse_loss,
        device=federation.device,
    )
