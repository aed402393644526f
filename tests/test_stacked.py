"""Stacking is used on a GPU, but its logic is the same on any device."""

import pytest
import torch
from torch import nn

import fedworth
from fedworth.run.arithmetic import float32_arithmetic
from fedworth.scoring import setup
from fedworth.scoring.module import stack as stacking
from fedworth.scoring.module.stack import Stack
from fedworth.scoring.reading import IGNORED
from fedworth.scoring.sampling.picked import RowRunner
from fedworth.scoring.setup import ScoringInputs
from fedworth.scoring.stacked import StackedScorer
from fedworth.valuation import make_game
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST


def convolutional(norm=lambda: nn.GroupNorm(2, 6)):
    return nn.Sequential(
        nn.Unflatten(1, (1, 4, 5)),
        *(nn.Conv2d(1, 6, 3, padding=1), norm(), nn.ReLU(inplace=True), nn.Conv2d(6, 6, 1), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(24, CLASSES)),
    )


def batch_norm():
    return convolutional(lambda: nn.BatchNorm2d(6))


def attending():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (5, 4)), layer, nn.Flatten(), nn.Linear(FEATURES, CLASSES))


def frozen_below():
    model = batch_norm()
    model[1].requires_grad_(False)
    return model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
        self.second.weight = self.first.weight

    def forward(self, x):
        self.last = self.first(x).sin().detach()  # a layer may keep what it made
        return self.second(self.first(x).sin())[:, :CLASSES]


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin() * (2 if self.weight.sum() > 0 else 1)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.head(self.cells(x.view(-1, 5, 4))[0][:, -1])


STACKABLE = [convolutional, batch_norm, attending, frozen_below, Tied]


def played(build, folder, device="cpu"):
    torch.manual_seed(0)
    trained = federations.train(build(), "abc", rounds=2)
    inputs = ScoringInputs(trained.model, TEST, metric="log-loss", device=device)
    return make_game(fedworth.Run(trained.record(folder / "run")), inputs)


def checked(scorer):
    return Stack.checked(scorer.model, scorer.survey.models, scorer.test.batches[0])


@pytest.mark.parametrize("build", STACKABLE)
def test_stacked_models_score_as_they_do_one_by_one(tmp_path, monkeypatch, build):
    game = played(build, tmp_path)
    scorer = game.scorer
    expected, stack = fedworth.shapley(game).utilities, checked(scorer)
    monkeypatch.setattr(Stack, "at_once", lambda *_: 4)  # two groups, and the second is smaller
    monkeypatch.setattr(Stack, "_in_turn", None)
    monkeypatch.setattr(scorer.model, "load", None)
    game.scorer = StackedScorer(scorer.model, scorer.survey, scorer.spec, stack)
    assert fedworth.shapley(game).utilities == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "build", [lambda: Branching(FEATURES, CLASSES), lambda: Noisy(FEATURES, CLASSES), Recurrent]
)
def test_a_model_that_cannot_be_stacked_is_left_as_it_was(tmp_path, build):
    game = played(build, tmp_path)
    expected = fedworth.shapley(game).utilities
    assert checked(game.scorer) is None
    assert fedworth.shapley(game).utilities == expected


def test_models_go_in_turn_when_the_card_is_full(tmp_path, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    scorer = played(convolutional, tmp_path).scorer
    stack, weights = checked(scorer), scorer.survey.models.stacked()
    own = scorer.test.batches[0].inputs.map(lambda rows: rows[:60].view(2, 30, -1))
    together = stack.on_own_rows(weights, own)
    monkeypatch.setattr(stacking, "functional_call", full)
    torch.testing.assert_close(stack.on_own_rows(weights, own), together)


def classes():
    return convolutional(), lambda rows: federations.blobs(rows, rows), nn.functional.cross_entropy


def tokens():
    def lines(rows):
        codes = torch.randint(9, (rows, 6))
        return codes, (codes + torch.randint(2, codes.shape)).masked_fill(codes == 0, IGNORED)

    model = nn.Sequential(nn.Embedding(9, 8), nn.Tanh(), nn.Linear(8, 10))
    return model, lines, lambda outputs, labels: nn.functional.cross_entropy(outputs.mT, labels)


def pixels():
    def images(rows):
        inputs = torch.randn(rows, 2, 5, 5)
        return inputs, (inputs + torch.randn_like(inputs) > 0.3).float()

    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    return model, images, nn.functional.binary_cross_entropy_with_logits


SAMPLED = [
    *((classes, metric) for metric in ("accuracy", "auroc")),
    *((tokens, metric) for metric in ("accuracy", "log-loss", "macro-f1")),
    *((pixels, metric) for metric in ("dice", "brier", "r2")),
]


def sampled_task(task, folder):
    """A run, its model and a test set whose blocks of rows differ in size."""
    torch.manual_seed(0)
    model, examples, loss = task()
    data = {client: examples(100 + 40 * client) for client in range(4)}
    return (
        federations.train(model, rounds=2, data=data, loss=loss).record(folder / "run"),
        model,
        examples(493),
    )


@pytest.mark.parametrize("room", [2**27, 2**18])
@pytest.mark.parametrize(("task", "metric"), SAMPLED)
def test_stacked_models_on_their_own_rows_score_as_they_do_one_by_one(
    tmp_path, monkeypatch, task, metric, room
):
    def scorer(network, survey, spec):
        stack = Stack.checked(network, survey.models, survey.task.test.batches[0])
        made = StackedScorer(network, survey, spec, stack)
        monkeypatch.setattr(stacking, "room_on", lambda _: room)
        return made

    given, options = sampled_task(task, tmp_path), {"estimator": "sampled-rows", "precision": 0.5}
    expected = fedworth.value(*given, metric=metric, device="cpu", **options)
    monkeypatch.setattr(setup, "stacked_scorer", scorer)
    for plain in ("by_row", "sums"):
        monkeypatch.setattr(RowRunner, plain, None)
    found = fedworth.value(*given, metric=metric, device="cpu", **options)
    assert found.row_sample.spreads == pytest.approx(expected.row_sample.spreads, rel=1e-3)
    assert found.utilities == pytest.approx(expected.utilities, abs=1e-5)


def test_a_broken_model_spoils_only_its_own_sums(tmp_path):
    run, model, test = sampled_task(tokens, tmp_path)
    plain = make_game(fedworth.Run(run), ScoringInputs(model, test, device="cpu")).scorer
    stacked = StackedScorer(plain.model, plain.survey, plain.spec, checked(plain))
    models, rows = plain.survey.models[torch.tensor([0, 1, 1])], torch.arange(30).split(10)
    models.coefficients[1] = torch.nan
    expected, found = (
        torch.cat([*each.runner().sums(each.metric, models, rows)]) for each in (plain, stacked)
    )
    assert found.isnan().any(1).tolist() == [False, True, False]
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("newer", [False, True])
def test_reduced_precision_is_set_aside_and_given_back(monkeypatch, request, newer):
    backends = torch.backends
    operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    if newer:
        backends.cuda.matmul.fp32_precision = "tf32"
    else:
        torch.set_float32_matmul_precision("medium")
    before = [each.fp32_precision for each in operations]
    with float32_arithmetic():
        assert {each.fp32_precision for each in operations} <= {"ieee", "none"}
        assert not any([backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32])
    assert [each.fp32_precision for each in operations] == before
    assert backends.cudnn.benchmark
    assert backends.cudnn.allow_tf32
