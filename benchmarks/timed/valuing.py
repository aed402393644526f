"""`value` on perceptrons: each game, estimator, metric and evaluator."""

from unittest.mock import patch

from models import layers
from torch import nn

import fedworth
from fedworth.estimators import ESTIMATORS
from fedworth.scoring.metrics import METRICS
from fedworth.simulation import Federation, Training, federate

LEAD = "Times quicker than the plain loop"
REGRESSION = ("r2", "squared-error", "absolute-error")


def options(bench):
    classifiers = bench.small(), bench.large()
    cases, regressions = (
        [(federation, bench.recorded(federation)) for federation in pair]
        for pair in (classifiers, map(_as_regression, classifiers))
    )
    yield "The defaults", LEAD, *(bench.lead(*case) for case in cases)
    for option, names in [
        ("game", ["or", "mr", "gtg"]),
        ("estimator", ESTIMATORS.keys() - {"exact", "sampled-rows"}),
        ("metric", METRICS.keys() - {"accuracy", "dice", "iou", "c-index"}),
    ]:
        for name in sorted(names):
            chosen = regressions if name in REGRESSION else cases
            yield f"The {option} `{name}`", LEAD, *(bench.lead(*case, **{option: name}) for case in chosen)
    with patch("fedworth.scoring.perceptron.scorer.trace_perceptron", lambda *_: None):
        yield "The general scorer", LEAD, *(bench.lead(*case, turns=1) for case in cases)
    crowd = federate(
        bench.mnist, "dirichlet-0.5", 30, training=Training(epochs=1, rate=0.1), device=bench.device
    )
    yield "30 clients, default settings", LEAD, "", bench.lead(crowd, bench.recorded(crowd), turns=1)


def cut_off(bench):
    path = bench.recorded(bench.large())
    quick = fedworth.value(path, device=bench.device).shares
    with patch("fedworth.scoring.perceptron.scorer.SMALL_JOB", float("inf")):
        whole = fedworth.value(path, device=bench.device).shares
    moved = max(abs(whole[client] - share) for client, share in quick.items())
    yield "The cut-off basis", "The most that a share moves", "", f"{moved:.5f}"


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
