import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedworth
from fedworth import FedworthError
from fedworth.run import Solo
from fedworth.simulation import Federation, Pooled, Retrain, Training, federate, load_data, trainers
from fedworth.simulation.splits import HARD_SPLITS, PAPER_SPLITS, deal, find_split
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, shapley_by_permutations

SHORT = {"rounds": 3, "epochs": 2, "batch": 30, "rate": 0.05}
CLIENTS = {name: federations.blobs(70 + 21 * place, place) for place, name in enumerate("abc")}


@pytest.fixture(scope="module")
def digits():
    return load_data("digits")


def dealt(split, clients=5, each=5420):
    """Each row's input is its true class."""
    labels = torch.arange(10).repeat(each)
    return deal(find_split(split), (labels[:, None].float(), labels), clients, np.random.default_rng(0))


def counts(clients):
    return [inputs[:, 0].long().bincount(minlength=10).tolist() for inputs, _ in clients]


def wrong(clients):
    return [(inputs[:, 0] != labels).double().mean().item() for inputs, labels in clients]


def test_the_papers_five_splits():
    assert counts(dealt("iid")) == [[1084] * 10] * 5
    assert counts(dealt("label-skew"))[1] == [271, 271, 4336, 4336, *[271] * 6]
    assert [row[0] for row in counts(dealt("size-skew"))] == [542, 813, 1084, 1355, 1626]
    assert wrong(dealt("label-noise", 10)) == pytest.approx(np.repeat([0, 0.05, 0.1, 0.15, 0.2], 2))
    spreads = [(inputs[:, 0] - labels).std().item() for inputs, labels in dealt("feature-noise")]
    assert spreads == pytest.approx([0, 0.2, 0.4, 0.6, 0.8], abs=0.02)


def test_the_harder_splits():
    assert all(np.count_nonzero(row) == 2 for row in counts(dealt("shards")))
    assert [np.count_nonzero(row) for row in counts(dealt("unique-classes"))] == [10, 7, 7, 7, 7]
    assert wrong(dealt("label-flipper")) == [0, 0, 0, 0, 1]
    assert wrong(dealt("heavy-noise", 4)) == pytest.approx([0, 0.3, 0.6, 0.9], abs=1e-3)
    assert (
        np.max(counts(dealt("dirichlet-0.05")), axis=0).mean()
        > 2 * np.max(counts(dealt("dirichlet-50")), axis=0).mean()
    )


@pytest.mark.parametrize("clients", [1, 3, 15, 60])
@pytest.mark.parametrize("split", PAPER_SPLITS | HARD_SPLITS)
def test_every_row_goes_to_one_client_and_every_client_gets_one(split, clients):
    sizes = [len(labels) for _, labels in dealt(split, clients, each=6)]
    assert (len(sizes), sum(sizes)) == (clients, 60)
    assert min(sizes) >= 1


def deep():
    return nn.Sequential(
        nn.Linear(FEATURES, 70), nn.ReLU(), nn.Linear(70, 9), nn.ReLU(), nn.Linear(9, CLASSES)
    )


class Detached(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)).detach())


@pytest.mark.parametrize(
    ("build", "settings", "trainer"),
    [
        (federations.perceptron, {}, "compiled"),
        (deep, {"turnout": 0.6}, "compiled"),
        (federations.perceptron, {"momentum": 0.9, "proximal": 0.5}, "stacked"),
        (federations.perceptron, {"optimizer": "adam", "rate": 0.01}, "stacked"),
        (
            lambda: nn.Sequential(nn.Linear(FEATURES, 8, bias=False), nn.Tanh(), nn.Linear(8, CLASSES)),
            {},
            "stacked",
        ),
        (lambda: nn.Sequential(nn.Linear(FEATURES, 8), nn.Dropout(), nn.Linear(8, CLASSES)), {}, "plain"),
        (lambda: Detached(*federations.perceptron()), {}, "plain"),
    ],
)
def test_quick_trainers_give_the_plain_trainers_models(monkeypatch, build, settings, trainer):
    torch.manual_seed(0)
    model, members = build(), np.array([[i >> bit & 1 for bit in range(3)] for i in range(8)], bool)
    quick, plain = (Federation(model, CLIENTS, TEST, Training(**SHORT | settings)) for _ in range(2))
    assert quick.trainer.name == (
        "stacked" if trainer == "compiled" and quick.device.type == "cuda" else trainer
    )
    monkeypatch.setattr(trainers, "_candidates", lambda *_: [])
    for game in (Retrain, Pooled):
        torch.testing.assert_close(
            game(quick).models(members), game(plain).models(members), atol=1e-4, rtol=0
        )


def plain_fedavg(federation, members, proximal):
    model, state = federations.perceptron(), federation.initial
    for round_ in range(3):
        sent = {}
        for place in (p for p in federation.present(round_) if federation.clients[p] in members):
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            for epoch in federation.job(state, [place], round_).order:
                for rows in epoch.split(30):
                    optimizer.zero_grad()
                    loss = nn.functional.cross_entropy(
                        model(federation.data[0][rows]), federation.data[1][rows]
                    )
                    drift = sum(
                        (tensor - state[key]).square().sum() for key, tensor in model.named_parameters()
                    )
                    (loss + proximal / 2 * drift).backward()
                    optimizer.step()
            sent[place] = federations.snapshot(model)
        state = federations.mean(sent, federation.sizes.tolist()) if sent else state
    return federations.Trained(model, state, []).accuracy(state)


@pytest.mark.parametrize("proximal", [0, 2.0])
def test_retraining_is_fedavg_run_again_and_ends_where_the_recorded_run_does(tmp_path, proximal):
    federation = Federation(
        federations.perceptron(), CLIENTS, TEST, Training(**SHORT, turnout=0.7, proximal=proximal)
    )
    result = fedworth.shapley(Retrain(federation))
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: plain_fedavg(federation, s, proximal), "abc")
    )
    assert result.everyone == fedworth.value(federation.record(tmp_path / "run"), federation.model).everyone


@pytest.mark.parametrize("estimator", fedworth.estimators.ESTIMATORS)
def test_every_estimator_works_on_the_games_that_train(estimator):
    federation = Federation(federations.perceptron(), CLIENTS, TEST, Training(**SHORT), free_riders=["c"])
    result = fedworth.shapley(Pooled(federation, "log-loss"), estimator=estimator)
    assert result.values["b"] > abs(result.values["c"])


def test_one_seed_fixes_a_run(digits, tmp_path):
    def fingerprint(name, seed):
        training = Training(rounds=2, epochs=1, turnout=0.7)
        model = lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))  # noqa: E731
        return (
            federate(digits, "label-noise", 3, model, training, seed=seed).record(tmp_path / name).fingerprint
        )

    assert fingerprint("a", 1) == fingerprint("b", 1) != fingerprint("c", 2)


def test_the_built_in_cnn_and_ones_own_dataset(digits, tmp_path):
    own = TensorDataset(*digits.train), [part.numpy() for part in digits.test]
    federation = federate(
        own, "free-rider", 3, "cnn", Training(rounds=3, epochs=3, optimizer="adam"), rows=600
    )
    result = fedworth.value(federation.record(tmp_path / "run"))
    assert result.everyone > 0.5
    assert result.values["client-3"] <= 0
    assert fedworth.shapley(Retrain(federation)).everyone == result.everyone


def test_solo_runs_come_first_and_leave_the_rounds_as_they_were(digits, tmp_path):
    federation = federate(digits, clients=3, training=Training(rounds=9, epochs=1, turnout=0.7))
    run, bare = federation.record(tmp_path / "run"), federation.record(tmp_path / "bare", solo=False)
    assert not bare.solos
    for file in bare.path.glob("*.safetensors"):
        assert file.read_bytes() == (run.path / file.name).read_bytes()
    for client, rounds in run.weights_by_client().items():
        expected = sorted({len(rounds), *(k for k in (1, 2, 4, 8) if k < len(rounds))})
        assert run.solos[client] == tuple(Solo(k, after_round=0, late=False) for k in expected)


@pytest.mark.parametrize(("batch", "same"), [(500, True), (16, False)])
def test_a_solo_run_is_retraining_alone_in_another_batch_order(tmp_path, batch, same):
    training = Training(rounds=3, epochs=2, batch=batch, rate=0.1, server="fedavgm,momentum=0.5")
    federation = Federation(federations.perceptron(), CLIENTS, TEST, training)
    run = federation.record(tmp_path / "run")
    alone = Retrain(federation).models(np.eye(len(CLIENTS), dtype=bool))
    for place, client in enumerate(federation.clients):
        solo = run.solo_model(client)
        assert all(torch.allclose(solo[key], alone[key][place], atol=1e-5) for key in solo) == same


@pytest.mark.parametrize("server", ["fedavg", "fedadam,rate=0.01"])
def test_an_interrupted_simulation_is_not_valued_and_resumes(digits, tmp_path, monkeypatch, server):
    federation = federate(digits, clients=3, training=Training(**SHORT, server=server))
    whole, real = federation.record(tmp_path / "whole"), federation.train
    calls = iter([1, 1, 0, 1, 1, 1, 1, 1, 0])  # it stops in the solo runs, and then in the third round
    monkeypatch.setattr(federation, "train", lambda jobs, round_: 1 / next(calls) and real(jobs, round_))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            federation.record(tmp_path / "run", resume=True)
    with pytest.raises(FedworthError, match="stopped after 2 of 3 rounds"):
        fedworth.value(tmp_path / "run")
    with pytest.raises(FedworthError, match="other data or settings"):
        federate(digits, clients=3, training=Training(**SHORT), seed=1).record(tmp_path / "run", resume=True)
    monkeypatch.undo()
    assert federation.record(tmp_path / "run", resume=True).fingerprint == whole.fingerprint


@pytest.mark.parametrize(
    ("settings", "training", "message"),
    [
        ({"clients": 5000}, {}, "more clients"),
        ({"split": "dirichlet-0"}, {}, "no split 'dirichlet-0'"),
        ({"rows": 10**6}, {}, "only 1,200 training rows"),
        ({"model": lambda: nn.Linear(3, 3)}, {}, "Training failed"),
        ({}, {"rate": 1e30}, "diverged in round 1"),
        ({}, {"turnout": 0}, "`turnout` must be above 0"),
        ({}, {"rounds": 0}, "`rounds` must be"),
    ],
)
def test_impossible_settings(digits, tmp_path, settings, training, message):
    with pytest.raises(FedworthError, match=message):
        federate(digits, training=Training(**training), **settings).record(tmp_path / "run")


def test_a_single_logit_that_starts_between_0_and_1_is_not_read_as_a_probability(tmp_path):
    def loss(outputs, labels):
        return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], labels.float())

    model = nn.Linear(FEATURES, 1)
    model.load_state_dict({"weight": torch.zeros(1, FEATURES), "bias": torch.tensor([0.5])})
    clients = {c: federations.blobs(90, c, classes=2) for c in range(2)}
    training = Training(rounds=10, epochs=10, rate=0.005)
    federation = Federation(model, clients, federations.blobs(99, 5, classes=2), training, loss=loss)
    recorded = fedworth.value(federation.record(tmp_path / "run"), model, metric="log-loss")
    assert fedworth.shapley(Retrain(federation, "log-loss")).everyone == pytest.approx(recorded.everyone)


@pytest.mark.parametrize(("shape", "batches"), [((4,), 2), ((4, 3), 3)])
def test_a_last_batch_of_one_row_is_left_out_only_where_batchnorm_cannot_take_it(tmp_path, shape, batches):
    torch.manual_seed(0)
    data = torch.randn(21, *shape), torch.arange(21) % 2
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(data[0][0].numel(), 2))
    federation = Federation(model, {"a": data}, data, Training(rounds=1, epochs=1, batch=10))
    (step,) = federation.record(tmp_path / "run").steps(["0.num_batches_tracked"])
    assert step.sent[0] == batches


def test_a_model_that_fails_on_one_row_for_another_reason_is_refused(tmp_path):
    class Squeezed(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).squeeze().cumsum(1)  # no perceptron, so it trains plainly

    data = federations.blobs(21, 0)
    federation = Federation(Squeezed(FEATURES, CLASSES), {"a": data}, TEST, Training(rounds=1, batch=10))
    with pytest.raises(FedworthError, match="Training failed"):
        federation.record(tmp_path / "run")
