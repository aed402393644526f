"""Stacking is used on a GPU, but its logic is the same on any device."""

import pytest
import torch
from torch import nn

import fedworth
from fedworth.run.arithmetic import float32_arithmetic
from fedworth.scoring import stacked
from fedworth.scoring.setup import ScoringInputs
from fedworth.scoring.stacked import Stack, StackedScorer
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
    monkeypatch.setattr(stacked, "functional_call", full)
    torch.testing.assert_close(stack.on_own_rows(weights, own), together)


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
