import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedworth
from fedworth import FedworthError
from fedworth.games import Gtg
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, Trained

X, Y = TEST


@pytest.mark.parametrize(
    "test",
    [
        (X.double().numpy(), Y.numpy()),
        [X.tolist(), Y.tolist()],
        (X, Y[:, None].float()),
        (X, nn.functional.one_hot(Y)),
        TensorDataset(X, Y),
        list(zip(X, Y.tolist(), strict=True)),
        zip(X.split(50), Y.split(50), strict=True),
        DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True),
    ],
    ids=["arrays", "lists", "column of floats", "one-hot", "dataset", "rows", "batches", "loader"],
)
def test_every_form_of_a_test_set_gives_the_same_values(trained, run, test):
    expected = fedworth.value(run, trained.model, TEST).values
    assert fedworth.value(run, trained.model, test).values == pytest.approx(expected, abs=1e-12)


def test_the_model_and_the_random_state_come_back_as_they_went_in(run):
    model = federations.perceptron(seed=5).half().train()
    before, random_state = federations.snapshot(model), torch.get_rng_state()
    fedworth.value(run, model, DataLoader(TensorDataset(X, Y), batch_size=50, shuffle=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"model": federations.perceptron(hidden=9)},
            r"does not match the run: '0.bias' has the shape \[9\]",
        ),
        ({"model": nn.Linear(FEATURES, CLASSES)}, "has the key '2.bias', which the model lacks"),
        ({"model": federations.perceptron}, "must be a torch.nn.Module"),
        ({"model": None}, "needs your model"),
        ({"test": (X[:0], Y[:0])}, "test set is empty"),
        ({"test": (X, Y[:-1])}, "400 inputs but 399 labels"),
        ({"test": (X, Y + 1)}, "label 4, but the model's classes are 0 to 3"),
        ({"test": (X * np.nan, Y)}, "non-finite inputs"),
        ({"test": (X[:, :5], Y)}, "model fails on the test set"),
        ({"test": (X, ["cat"] * 400)}, "labels must be numbers"),
        ({"test": X}, "must be a pair"),
        ({"game": "chess"}, "no game 'chess'. Choose from: auto, replay"),
        ({"estimator": "guess"}, "no estimator 'guess'"),
        ({"metric": "beauty"}, "no metric 'beauty'"),
        ({"device": "cuda:99"}, "not available"),
        ({"estimator": "exact", "budget": 15}, "budget of 16"),
        ({"run": "nowhere"}, "no run at nowhere"),
    ],
)
def test_bad_input_is_refused_by_name(trained, run, arguments, message):
    with pytest.raises(FedworthError, match=message):
        fedworth.value(**{"run": run, "model": trained.model, "test": TEST} | arguments)


def test_the_callers_autocast_changes_nothing(trained, run):
    expected = fedworth.value(run, trained.model, TEST)
    with torch.autocast("cpu"):
        assert fedworth.value(run, trained.model, TEST) == expected


def test_a_run_without_rounds_is_refused(trained, tmp_path):
    with pytest.raises(FedworthError, match="no rounds"):
        fedworth.value(
            Trained(trained.model, trained.initial, []).record(tmp_path / "run"), trained.model, TEST
        )


def test_a_run_that_made_the_model_worse_has_values_but_no_money(trained, tmp_path):
    good = copy.deepcopy(trained.model)
    good.load_state_dict(trained.rounds[-1][2])
    data = {
        client: (inputs, (labels + 1) % CLASSES)
        for client in range(3)
        for inputs, labels in [federations.blobs(99, client)]
    }
    result = fedworth.value(federations.train(good, data=data).record(tmp_path / "run"), good, TEST)
    assert sum(result.values.values()) < 0
    for ask in (lambda: result.shares, lambda: fedworth.pay(result, 100)):
        with pytest.raises(FedworthError, match="did not improve the model: accuracy went from"):
            ask()


@pytest.mark.parametrize("game", ["or", "replay"])
def test_batch_norm_statistics_stay_valid_whatever_the_server_did_with_them(tmp_path, game):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, CLASSES))
    data = {
        c: (inputs * scale, labels)
        for c, scale in enumerate([0.05, 1, 6])
        for inputs, labels in [federations.blobs(100, c)]
    }
    trained = federations.train(model, data=data)
    result = fedworth.value(trained.record(tmp_path / "run"), model, TEST, game=game)
    assert result.everyone == pytest.approx(trained.accuracy(trained.rounds[-1][2]))

    parameters = dict(model.named_parameters())
    rounds = [
        (models, weights, {k: aggregate[k] for k in parameters})
        for models, weights, aggregate in trained.rounds
    ]
    without = Trained(model, trained.initial, rounds).record(tmp_path / "without buffers")
    alone = Trained(model, trained.initial, [(m, w, trained.initial | a) for m, w, a in rounds])
    kept = fedworth.value(without, model, TEST, game=game, baseline="initial")
    assert kept.everyone == pytest.approx(alone.accuracy(alone.rounds[-1][2]))
    assert kept.everyone != pytest.approx(result.everyone)
    stripped = [
        (
            {c: m | {k: t for k, t in trained.initial.items() if k not in parameters} for c, m in ms.items()},
            w,
            a,
        )
        for ms, w, a in alone.rounds
    ]
    same = Trained(model, trained.initial, stripped).record(tmp_path / "never sent")
    assert fedworth.value(same, model, TEST, game=game, baseline="initial").values == kept.values


def test_wrapped_models_and_partial_state_dicts(tmp_path):
    model = federations.perceptron()
    model[0].requires_grad_(False)
    trained = federations.train(model)
    expected = fedworth.value(trained.record(tmp_path / "whole"), model, TEST).values

    def head(state):
        return {f"_orig_mod.{key}": tensor for key, tensor in state.items() if key.startswith("2.")}

    rounds = [
        ({c: head(m) for c, m in models.items()}, weights, head(after))
        for models, weights, after in trained.rounds
    ]
    run = Trained(model, head(trained.initial), rounds).record(tmp_path / "head")
    assert fedworth.value(run, nn.DataParallel(model), TEST).values == pytest.approx(expected)
    with pytest.raises(
        FedworthError, match=r"does not hold 2 of the model's trainable tensors, such as '0\.weight'"
    ):
        fedworth.value(run, federations.perceptron(), TEST)
    assert fedworth.value(run, federations.perceptron(), TEST, as_given="0").values == pytest.approx(expected)


def test_a_single_output_is_read_as_a_logit_or_a_probability(tmp_path):
    torch.manual_seed(0)
    model, test = nn.Sequential(nn.Linear(FEATURES, 1), nn.Flatten(0)), federations.blobs(300, 9, classes=2)
    trained = federations.train(
        model,
        data={client: federations.blobs(60, client, classes=2) for client in range(3)},
        loss=lambda outputs, labels: nn.functional.binary_cross_entropy_with_logits(outputs, labels.float()),
    )
    run = trained.record(tmp_path / "run")
    result = fedworth.value(run, model, test)
    model.load_state_dict(trained.rounds[-1][2])
    assert result.everyone == pytest.approx(((model(test[0]) > 0) == test[1]).double().mean().item())
    assert fedworth.value(run, model.append(nn.Sigmoid()), test).values == pytest.approx(result.values)


def test_a_saved_result_comes_back_whole(trained, run, tmp_path):
    result = fedworth.value(run, trained.model, TEST)
    result.save(tmp_path / "result.json")
    assert fedworth.Result.load(tmp_path / "result.json") == result
    assert result.run == fedworth.Run(run).fingerprint
    with pytest.raises(FedworthError, match="already exists"):
        result.save(tmp_path / "result.json")


class Merging(nn.Linear):
    """Folds its adapter into its weight for evaluation, as loralib's layers do."""

    def __init__(self):
        super().__init__(FEATURES, CLASSES)
        self.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.zeros(CLASSES, FEATURES)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def test_a_layer_that_merges_weights_for_evaluation(tmp_path):
    torch.manual_seed(0)
    trained = federations.train(Merging())
    final = Merging()
    final.load_state_dict(trained.rounds[-1][2])
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST)
    assert result.everyone == pytest.approx((final.eval()(X).argmax(1) == Y).double().mean().item())


def test_a_model_that_is_random_in_evaluation_mode_gives_one_result(trained, run):
    model = copy.deepcopy(trained.model)
    model[1].register_forward_hook(lambda module, inputs, hidden: nn.functional.dropout(hidden))
    random_state = torch.get_rng_state()
    first = fedworth.value(run, model, TEST)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.manual_seed(123)
    assert fedworth.value(run, model, TEST) == first


def test_a_client_without_weight_is_paid_nothing_under_sampling(trained, tmp_path):
    rounds = [(m | {"z": m["a"]}, weights | {"z": 0}, after) for m, weights, after in trained.rounds]
    run = Trained(trained.model, trained.initial, rounds).record(tmp_path / "run")
    results = [fedworth.value(run, trained.model, TEST, budget=20, seed=seed) for seed in range(6)]
    assert max(result.values["z"] for result in results) > 1e-4
    assert all(fedworth.pay(result, 10_000).amounts["z"] == 0 for result in results)


def test_no_gain_names_its_cause(trained, run, monkeypatch):
    with pytest.raises(FedworthError, match="higher_is_better = False"):
        fedworth.pay(fedworth.value(run, trained.model, TEST, metric=nn.functional.cross_entropy), 1)
    monkeypatch.setattr(Gtg, "least_change", 1)
    with pytest.raises(FedworthError, match="enough for gtg"):
        fedworth.pay(fedworth.value(run, trained.model, TEST, game="gtg"), 1)
