import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

import fedworth
from fedworth import FedworthError
from fedworth.crowd import train
from fedworth.studies.crowd_recording import record

PENALTY, ROWS = 0.05, 240
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 8)) * (rng.random((ROWS, 8)) < 0.5)
X[5] = 0
TARGETS = X @ rng.normal(size=8) + 0.5 + 0.3 * rng.normal(size=ROWS)
LABELS = {"ridge": TARGETS, "svm": np.sign(TARGETS)}
HELD = {"a": slice(0, 30), "b": slice(30, 150), "c": slice(150, ROWS)}


def dealt(labels, layout=np.asarray):
    return {name: (layout(X[rows]), labels[rows]) for name, rows in HELD.items()}


def objective(loss, weights, intercept):
    outputs, y = X @ weights + intercept, LABELS[loss]
    losses = (outputs - y) ** 2 / 2 if loss == "ridge" else np.maximum(0, 1 - y * outputs)
    return losses.mean() + PENALTY * (weights @ weights + intercept**2) / 2


def central_optimum(loss, intercept):
    svm = LinearSVC(C=1 / (PENALTY * ROWS), loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**6)
    solver = Ridge(PENALTY * ROWS, fit_intercept=False) if loss == "ridge" else svm
    weights = solver.fit(np.c_[X, np.full(ROWS, intercept)], LABELS[loss]).coef_.ravel()
    return objective(loss, weights[:-1], weights[-1])


@pytest.mark.parametrize("loss", ["ridge", "svm"])
@pytest.mark.parametrize("layout", [np.asfortranarray, sparse.csc_matrix])
@pytest.mark.parametrize(("intercept", "aggregation"), [(False, 1), (True, 1), (True, 1 / 3)])
def test_training_reaches_the_central_optimum(loss, layout, intercept, aggregation):
    thetas = {"a": 0.1, "b": 0.5, "c": 0.8}
    fit = train(
        dealt(LABELS[loss], layout),
        loss,
        thetas,
        penalty=PENALTY,
        intercept=intercept,
        aggregation=aggregation,
    )
    best = central_optimum(loss, intercept)
    assert (fit.converged, fit.notes) == (True, ())
    assert objective(loss, fit.weights, fit.intercept) == pytest.approx(best, rel=1e-6)
    duals = np.array([each.objective - each.gap for each in fit.history])
    assert (duals <= best + 1e-12).all()
    assert (np.diff(duals) >= -1e-12).all()
    assert all((each.thetas <= list(thetas.values())).all() for each in fit.history)


@pytest.mark.parametrize("loss", ["ridge", "svm"])
@pytest.mark.parametrize("theta", [0.01, 0.3, 0.9])
def test_the_certificate_is_the_gap_over_gap_plus_improvement(loss, theta):
    # A lone device's subproblem is the whole dual, which starts at 0.
    (first,) = train({"a": (X, LABELS[loss])}, loss, theta, penalty=PENALTY, max_rounds=1).history
    dual, best = first.objective - first.gap, central_optimum(loss, True)
    assert first.thetas[0] == pytest.approx(first.gap / (first.gap + dual))
    assert (best - dual) / best <= first.thetas[0] <= theta


def test_a_stricter_theta_takes_more_work():
    passes = [train(dealt(TARGETS), theta=theta, max_rounds=1).history[0].passes for theta in (0.01, 0.9)]
    assert (passes[0] > passes[1]).all()


def test_the_result_depends_on_the_seed_alone():
    data = dealt(TARGETS)
    weights = train(data, max_rounds=3).weights
    assert (train(dict(reversed(data.items())), max_rounds=3).weights == weights).all()
    assert train(dealt(TARGETS, sparse.coo_array), max_rounds=3).weights == pytest.approx(weights)
    assert train(dealt(TARGETS, torch.Tensor), max_rounds=3).weights == pytest.approx(weights, abs=1e-5)
    assert (train(data, max_rounds=3, seed=1).weights != weights).any()


def test_stopping_short_is_reported():
    fit = train(dealt(TARGETS), theta=1e-9, max_rounds=2, max_passes=1)
    assert not fit.converged
    assert "Stopped after 2 rounds" in fit.notes[0]
    assert "3 of the devices did not always certify" in fit.notes[1]


def test_nothing_to_learn_takes_one_round():
    fit = train(dealt(np.zeros(ROWS)))
    assert (fit.converged, len(fit.history), fit.weights.any()) == (True, 1, False)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {"loss": "svm"}, "labels must be 0 and 1, or -1 and 1"),
        ({}, {"loss": "lasso"}, "Choose from: ridge, svm"),
        ({}, {"theta": 1}, "`theta` must be above 0 and below 1"),
        ({}, {"theta": {"z": 0.5}}, "a θ for 'z', but no data"),
        ({}, {"penalty": 0}, "`penalty`"),
        ({"a": (X[:, :3], TARGETS)}, {}, "'a' has 3"),
        ({"a": (X, TARGETS[:9])}, {}, "9 labels"),
        ({"a": (X[:0], [])}, {}, "at least one row"),
        ({"a": ([[1, 2], [3, np.nan]], [0, 1])}, {}, "Row 2 of 'a'"),
        ({"a": X}, {}, "must be a pair"),
    ],
)
def test_refusals_leave_no_run_behind(tmp_path, change, settings, message):
    with pytest.raises(FedworthError, match=message):
        record(tmp_path / "run", dealt(TARGETS) | change, max_rounds=2, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("intercept", [True, False])
def test_a_recorded_training_can_be_valued(tmp_path, intercept):
    labels = (TARGETS > 0).astype(int)
    data = dealt(labels) | {"liar": (X[:40], 1 - labels[:40])}
    fit = record(tmp_path / "run", data, "svm", max_rounds=10, penalty=PENALTY, intercept=intercept)
    result = fedworth.value(tmp_path / "run", torch.nn.Linear(8, 1, intercept), (X, labels))
    assert result.everyone == pytest.approx(((fit.outputs(X) > 0) == labels).mean())
    assert min(result.values, key=result.values.get) == "liar"
