"""Scoring through `predict` and `evaluate`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch import nn

import fedworth
from fedworth import FedworthError, Policy
from fedworth.updates.roles import guess_buffers, guess_output_layer
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, Trained

X, Y = (part.numpy() for part in TEST)
SITES = {"north": slice(0, 100), "south": slice(100, 400)}


def predict(weights, inputs):
    return (inputs @ weights["0.weight"].T + weights["0.bias"]).clip(0) @ weights["2.weight"].T + weights[
        "2.bias"
    ]


def evaluate(weights):
    return (predict(weights, X).argmax(1) == Y).mean()


def at_sites(weights):
    hits = predict(weights, X).argmax(1) == Y
    return {site: (hits[rows].mean(), len(hits[rows])) for site, rows in SITES.items()}


@pytest.mark.parametrize("game", ["or", "replay", "mr"])
def test_all_three_ways_give_the_same_values_and_verify(trained, run, game):
    expected = fedworth.value(run, trained.model, TEST, game=game, baseline="initial")
    for way in ({"model": predict, "test": (X, Y)}, {"evaluate": evaluate}, {"evaluate": at_sites}):
        result = fedworth.value(run, game=game, baseline="initial", **way)
        assert result.values == pytest.approx(expected.values, abs=1e-9)
        assert result.test_sha256 == (expected.test_sha256 if "test" in way else None)
        assert fedworth.verify(result, run=run, **way).rescored


@pytest.mark.parametrize(
    ("inputs", "as_array"),
    [
        (pd.DataFrame(X).add_prefix("x").assign(ward="A"), lambda rows: rows.drop(columns="ward").to_numpy()),
        (scipy.sparse.csr_matrix(X), lambda rows: rows.toarray()),
        ([" ".join(map(str, row)) for row in X], lambda rows: np.float32([row.split() for row in rows])),
        ({"x": X}, lambda rows: rows["x"]),
    ],
    ids=["frame", "sparse", "texts", "dict"],
)
def test_predict_gets_inputs_of_the_kind_that_was_given(run, inputs, as_array):
    result = fedworth.value(run, lambda weights, rows: predict(weights, as_array(rows)), (inputs, Y))
    assert result.values == pytest.approx(fedworth.value(run, predict, (X, Y)).values)


def test_predict_may_return_classes_and_spoil_its_arguments(run):
    def rude(weights, inputs):
        classes = predict(weights, inputs).argmax(1)
        inputs[:] = 0
        return classes

    assert fedworth.value(run, rude, (X, Y)).values == pytest.approx(
        fedworth.value(run, predict, (X, Y)).values
    )


def test_keras_style_weights_give_the_modules_values(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, CLASSES))
    trained = federations.train(model)

    def numbered(state):
        return {str(i): t.numpy().T for i, t in enumerate(t for t in state.values() if t.is_floating_point())}

    def keras_predict(weights, inputs):
        w1, b1, gamma, beta, mean, variance, w2, b2 = weights.values()
        return (gamma * (inputs @ w1 + b1 - mean) / np.sqrt(variance + 1e-5) + beta).clip(0) @ w2 + b2

    rounds = [({c: numbered(m) for c, m in ms.items()}, w, numbered(a)) for ms, w, a in trained.rounds]
    run = Trained(model, numbered(trained.initial), rounds).record(tmp_path / "keras")
    expected = fedworth.value(trained.record(tmp_path / "torch"), model, TEST, metric="log-loss").values
    for stated in ({}, {"buffers": ["4", "5"], "output_layer": ["6", "7"]}):
        result = fedworth.value(run, keras_predict, (X, Y), metric="log-loss", **stated)
        assert result.values == pytest.approx(expected, abs=1e-5)
    other = fedworth.value(run, keras_predict, (X, Y), metric="log-loss", output_layer=[])
    assert other.values != pytest.approx(expected, abs=1e-4)
    assert fedworth.verify(other, run=run, model=keras_predict, test=(X, Y)).largest_difference == 0


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"coef_": (3, 9), "intercept_": (3,)}, {"coef_": 0, "intercept_": 0}),
        ({"w1": (9, 5), "b1": (5,), "w2": (5, 3), "b2": (3,)}, {"w2": -1, "b2": 0}),
        (
            {"Dense_0/kernel": (9, 3), "Dense_0/bias": (3,), "Dense_1/kernel": (3, 3), "Dense_1/bias": (3,)},
            {"Dense_1/kernel": -1, "Dense_1/bias": 0},
        ),
        (
            {"conv.weight": (8, 1, 3, 3), "conv.bias": (8,), "fc.weight": (3, 72), "fc.bias": (3,)},
            {"fc.weight": 0, "fc.bias": 0},
        ),
        ({"lora_A.weight": (4, 9), "lora_B.weight": (9, 4)}, {}),
    ],
)
@pytest.mark.parametrize("outputs", [3, None])
def test_the_output_layer_is_found_from_the_shapes(shapes, expected, outputs):
    assert guess_output_layer({key: torch.Size(shape) for key, shape in shapes.items()}, outputs) == expected


def test_statistics_are_known_by_their_names():
    keys = ["bn.weight", "bn.running_var", "bn/moving_mean", "batch_stats/BatchNorm_0/var", "running.weight"]
    assert set(guess_buffers(dict.fromkeys(keys, torch.ones(2)))) == set(keys[1:4])


def test_each_value_is_shown_by_site(run):
    result = fedworth.value(run, evaluate=at_sites)
    north = fedworth.value(run, evaluate=at_sites, without_sites="south")
    assert (result.test_rows, north.test_rows) == (400, 100)
    for client, parts in result.by_site.items():
        assert sum(parts.values()) == pytest.approx(result.values[client])
        assert parts["north"] == pytest.approx(north.values[client] / 4)


def test_a_loss_and_many_models_in_one_call(run):
    sizes = []

    def errors(models):
        sizes.append(len(models))
        return [1 - evaluate(weights) for weights in models]

    errors.higher_is_better, errors.batch_size = False, 10
    result = fedworth.value(run, evaluate=errors)
    assert result.values == pytest.approx(fedworth.value(run, evaluate=evaluate).values)
    assert sizes == [2, 10, 4]


class Flaky:
    def __init__(self, fails_after=99, answer=None, shift=0):
        self.calls, self.fails_after, self.answer, self.shift = 0, fails_after, answer, shift

    def __call__(self, weights):
        self.calls += 1
        scores = {site: (score + self.shift, rows) for site, (score, rows) in at_sites(weights).items()}
        return scores if self.calls <= self.fails_after else {"north": scores["north"]} | self.answer


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({}, "gave no score"),
        ({"south": TimeoutError("timed out")}, "timed out"),
        ({"south": (0.5, 7)}, "now has 7"),
    ],
)
def test_a_site_that_drops_out_stops_the_valuation_and_nothing_is_lost(run, answer, cause):
    with pytest.raises(FedworthError, match=f"site 'south' .*{cause}.*without_sites"):
        fedworth.value(run, evaluate=Flaky(10, answer))
    changed, resumed = Flaky(shift=0.01), Flaky()
    fedworth.value(run, evaluate=changed)
    assert fedworth.value(run, evaluate=resumed).values == fedworth.value(run, evaluate=at_sites).values
    assert (changed.calls, resumed.calls) == (16, 2 + 6)
    assert fedworth.value(run, evaluate=Flaky(10, answer), without_sites=["south"]).test_rows == 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"evaluate": lambda weights: "good"}, "must return a score"),
        ({"evaluate": lambda weights: 1 / 0}, "division by zero"),
        ({"evaluate": lambda weights: {"a": 0.5}}, r"a pair \(score, rows\)"),
        ({"evaluate": lambda weights: {"a": (np.nan, 3)}}, "no finite score at the site 'a'"),
        ({"evaluate": evaluate, "test": TEST}, "place of both"),
        ({"evaluate": evaluate, "baseline": "chance"}, "needs the test set's labels"),
        ({"evaluate": evaluate, "metric": "log-loss"}, "higher_is_better = False"),
        ({"evaluate": evaluate, "policy": Policy(test_set="0" * 64)}, "shows none"),
        ({"evaluate": evaluate, "policy": Policy(metric="task.py:other")}, "metric is other, not evaluate"),
        ({"evaluate": evaluate, "buffers": "bn"}, "'bn', which is none of the run's tensors"),
        ({"model": lambda weights, inputs: inputs[:3], "test": TEST}, "one row for each label"),
    ],
)
def test_bad_functions_are_refused_by_name(run, arguments, message):
    with pytest.raises(FedworthError, match=message):
        fedworth.value(run, **arguments)


@pytest.mark.parametrize("metric", ["accuracy", "task.py:evaluate"])
def test_evaluate_under_a_policy_ends_in_a_payout(run, metric):
    result = fedworth.value(run, evaluate=evaluate, policy=Policy(metric=metric))
    assert sum(fedworth.verify(result, pot=100, run=run, evaluate=evaluate).payout.amounts.values()) == 100


def test_the_command_line_takes_both(cli, run, tmp_path):
    np.savez(tmp_path / "test.npz", x=X, y=Y)
    for way in (
        ["--predict", f"{__name__}:predict", "--test", tmp_path / "test.npz"],
        ["--evaluate", f"{__name__}:at_sites"],
    ):
        status, out, err = cli("value", run, *way, "--out", tmp_path / "result.json", "--overwrite")
        assert status == 0, err
        assert cli("verify", tmp_path / "result.json", "--run", run, *way)[0] == 0
    assert "north" in out


def test_annotations_may_name_what_only_a_type_checker_imports(trained, run):
    def annotated(weights, inputs: NDArray):  # noqa: F821
        return predict(weights, inputs)

    class Annotated(nn.Sequential):
        def forward(self, pixels: Tensor):  # noqa: F821
            return super().forward(pixels)

    expected = fedworth.value(run, trained.model, TEST, game="or").values
    for way in ((annotated, (X, Y)), (Annotated(*trained.model), [({"pixels": TEST[0]}, TEST[1])])):
        assert fedworth.value(run, *way, game="or").values == pytest.approx(expected)
