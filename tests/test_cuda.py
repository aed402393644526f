"""A GPU gives what the CPU gives, and gives it again. All of these skip without one."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, make_scorer
from torch import nn

import fedworth
from fedworth.scoring.metrics import METRICS
from fedworth.scoring.stacked import StackedScorer
from fedworth.simulation import Federation, Pooled, Retrain, Training, federate
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST
from tests.test_stacked import SAMPLED, STACKABLE, Recurrent, played, sampled_task

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
OF_CLASSES = [name for name, spec in METRICS.items() if spec.kind == "classes"]


def own_loss(outputs, labels):
    return -nn.functional.cross_entropy(outputs, labels)


@pytest.fixture(scope="module", params=["perceptron", "cnn"])
def simulated(request, tmp_path_factory):
    training = Training(rounds=3, epochs=2, rate=0.1)
    federation = federate("digits", "dirichlet-0.5", 4, request.param, training, device="cpu")
    return federation.record(tmp_path_factory.mktemp("cuda") / "run")


def check_devices(run, model=None, test=None, metric="accuracy", **options):
    on_cpu, on_gpu, again = (
        fedworth.value(run, model, test, metric=metric, device=device, **options)
        for device in ("cpu", "cuda", "cuda:0")
    )
    assert (on_gpu.utilities, on_gpu.members) == (again.utilities, again.members)
    assert on_gpu.values == pytest.approx(on_cpu.values, rel=1e-3, abs=1e-3)
    given = {"run": run, "model": model, "test": test} | (
        {} if isinstance(metric, str) else {"metric": metric}
    )
    assert fedworth.verify(on_cpu, device="cuda", **given).rescored
    assert fedworth.verify(on_gpu, device="cpu", **given).rescored


@pytest.mark.parametrize("metric", [*OF_CLASSES, own_loss, make_scorer(f1_score, average="macro")])
def test_a_result_repeats_and_verifies_on_the_other_device(simulated, metric):
    check_devices(simulated, metric=metric)


@pytest.mark.parametrize("game", ["blend", "or", "mr", "gtg"])
def test_every_game(simulated, game):
    check_devices(simulated, metric="log-loss", game=game)


@pytest.mark.parametrize("metric", ["dice", "iou", "log-loss", "squared-error", "r2"])
def test_outputs_for_each_pixel(tmp_path, metric):
    def images(rows):
        inputs = torch.randn(rows, 1, 12, 12)
        return inputs, (inputs > 0.3).float()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))
    loss = nn.functional.mse_loss if METRICS[metric].kind == "numbers" else nn.BCEWithLogitsLoss()
    clients, test = {place: images(40 + 20 * place) for place in range(3)}, images(300)
    training = Training(rounds=3, epochs=2, batch=20, rate=0.02, optimizer="adam")
    federation = Federation(model, clients, test, training, loss=loss)
    check_devices(federation.record(tmp_path / "run"), model, test, metric)


@pytest.mark.parametrize("build", [*STACKABLE, Recurrent])
def test_models_are_stacked_where_they_can_be(tmp_path, build):
    assert isinstance(played(build, tmp_path, "cuda").scorer, StackedScorer) == (build in STACKABLE)


@pytest.mark.parametrize("build", [*STACKABLE, Recurrent])
def test_a_model_costs_the_same_on_both_devices(tmp_path, build):
    """Or `auto` could pick another estimator where the result is verified."""
    on_cpu, on_gpu = (played(build, tmp_path / device, device) for device in ("cpu", "cuda"))
    assert on_gpu.cost == on_cpu.cost
    assert fedworth.shapley(on_gpu).utilities == pytest.approx(fedworth.shapley(on_cpu).utilities, abs=1e-5)


@pytest.mark.parametrize(("task", "metric"), SAMPLED)
def test_sampled_rows(tmp_path, task, metric):
    check_devices(*sampled_task(task, tmp_path), metric, estimator="sampled-rows", precision=0.5)


def test_tf32_is_set_aside(tmp_path, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
    model = nn.Sequential(nn.Unflatten(1, (1, 4, 5)), *convolutions, nn.Flatten(), nn.Linear(384, CLASSES))
    run = federations.train(model, "abc", rounds=2).record(tmp_path / "run")

    def first_output(outputs, labels):  # a mean over rows would hide the rounding
        return outputs[0].abs().sum()

    expected = fedworth.value(run, model, TEST, metric=first_output, device="cpu").utilities
    torch.set_float32_matmul_precision("high")
    assert fedworth.value(run, model, TEST, metric=first_output).utilities == pytest.approx(
        expected, rel=5e-6
    )


def test_a_test_set_on_the_card(trained, run):
    on_card = fedworth.value(run, trained.model, tuple(part.cuda() for part in TEST))
    assert on_card.utilities == fedworth.value(run, trained.model, TEST).utilities


class OnlyForTheCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.arange(FEATURES) / FEATURES)


def test_auto_leaves_the_card_for_a_model_that_fails_there(tmp_path, caplog):
    model, clients = (
        OnlyForTheCpu(FEATURES, CLASSES),
        {place: federations.blobs(50, place) for place in range(3)},
    )
    run = Federation(model, clients, TEST, Training(rounds=2, epochs=1)).record(tmp_path / "run")
    assert fedworth.value(run, model).device == "cpu"
    assert len(caplog.messages) == 2
    with pytest.raises(fedworth.FedworthError, match="fails on the test set"):
        fedworth.value(run, model, device="cuda")


def test_a_label_without_a_class_does_not_cost_the_card():
    inputs, labels = federations.blobs(50, 0)
    federation = Federation(federations.perceptron(), {0: (inputs, labels + 1)}, TEST, device="cuda")
    with pytest.raises(fedworth.FedworthError, match="must be the model's classes"):
        Retrain(federation)
    torch.cuda.synchronize()


def test_a_small_card_is_enough_for_many_classes_and_rows(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 16), nn.ReLU(), nn.Linear(16, 200))
    run = federations.train(model, "abcdefghij", rounds=1).record(tmp_path / "run")
    torch.cuda.reset_peak_memory_stats()
    fedworth.value(run, model, federations.blobs(20_000, 0, 200), estimator="exact")
    assert torch.cuda.max_memory_allocated() < 2 * 2**30  # all outputs would take 16 GB


@pytest.mark.parametrize(
    "settings",
    [{}, {"momentum": 0.9, "proximal": 0.5}, {"optimizer": "adam"}, {"server": "fedavgm,momentum=0.5"}],
    ids=str,
)
@pytest.mark.parametrize("game", [Retrain, Pooled])
def test_retraining_gives_the_cpus_models(game, settings):
    clients = {place: federations.blobs(70 + 21 * place, place) for place in range(6)}
    members = np.random.default_rng(0).random((12, 6)) < 0.6
    training = Training(rounds=3, epochs=2, batch=30, turnout=0.8, **settings)
    on_cpu, on_gpu, again = (
        game(Federation(federations.perceptron(), clients, TEST, training, device=device)).models(members)
        for device in ("cpu", "cuda", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-4, rtol=0)
    torch.testing.assert_close(on_gpu, again, atol=0, rtol=0)


def test_one_seed_fixes_a_convolutional_run(tmp_path):
    federation = federate("digits", "iid", 3, "cnn", Training(rounds=2, epochs=2, rate=0.1))
    assert len({federation.record(tmp_path / name).fingerprint for name in "ab"}) == 1


@pytest.mark.parametrize("present", [None, lambda client, round_: (ord(client) + round_) % 3])
def test_many_coalitions_are_replayed_on_the_card_as_on_the_cpu(tmp_path, present):
    trained = federations.train(federations.perceptron(), "abcdefghijk", present=present)
    check_devices(trained.record(tmp_path / "run"), trained.model, TEST, "log-loss", estimator="exact")
