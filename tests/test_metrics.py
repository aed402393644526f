import copy
from types import SimpleNamespace

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.text import perplexity

import fedworth
from fedworth import FedworthError
from fedworth.games.one_round import OneRound
from fedworth.scoring.base import OutputScorer
from tests import federations
from tests.federations import FEATURES, TEST
from tests.outputs import fixed_outputs

X, Y = TEST


def _chances(outputs):
    chances = outputs.double().softmax(1)
    return chances[:, 1] if chances.shape[1] == 2 else chances


def _auroc(outputs, labels):
    return metrics.roc_auc_score(labels, _chances(outputs), multi_class="ovr")


REFERENCE = {
    "accuracy": lambda outputs, labels: metrics.accuracy_score(labels, outputs.argmax(1)),
    "balanced-accuracy": lambda outputs, labels: metrics.balanced_accuracy_score(labels, outputs.argmax(1)),
    "macro-f1": lambda outputs, labels: metrics.f1_score(labels, outputs.argmax(1), average="macro"),
    "auroc": _auroc,
    "log-loss": lambda outputs, labels: metrics.log_loss(labels, outputs.double().softmax(1)),
    "average-precision": lambda outputs, labels: metrics.average_precision_score(labels, _chances(outputs)),
    "brier": lambda outputs, labels: metrics.brier_score_loss(labels, _chances(outputs)),
    "perplexity": lambda outputs, labels: perplexity(outputs[None], labels[None]).item(),
    "absolute-error": lambda outputs, labels: metrics.mean_absolute_error(labels, outputs),
    "r2": lambda outputs, labels: metrics.r2_score(labels, outputs),
    "squared-error": lambda outputs, labels: metrics.mean_squared_error(labels, outputs),
}


def scores(name, outputs, labels, **options):
    scorer = fixed_outputs(name, outputs, labels, **options)
    return scorer.test, scorer.ends[1] * (1 if scorer.spec.higher_is_better else -1)


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize("name", REFERENCE)
def test_each_metric_is_scikit_learns_on_the_whole_set_and_without_a_fold(name, width):
    torch.manual_seed(0)
    labels = (torch.rand(600) ** 2 * width).long()
    outputs = 2 * torch.randn(600, width) + 2 * nn.functional.one_hot(labels)
    labels = (
        outputs + torch.randn(600, width) if name in ("r2", "squared-error", "absolute-error") else labels
    )
    test, found = scores(name, outputs, labels)
    assert found[0] == pytest.approx(REFERENCE[name](outputs, labels), abs=1e-5)
    rest = test.folds != 7
    assert found[8] == pytest.approx(
        REFERENCE[name](outputs[rest], labels[rest]),
        abs={"auroc": 2e-4, "average-precision": 1e-3}.get(name, 1e-5),
    )
    if labels.ndim == 1 and name != "perplexity":
        assert found[41:].sum() == pytest.approx(found[0])


@pytest.mark.parametrize("name", ["accuracy", "macro-f1", "auroc", "log-loss", "brier", "average-precision"])
def test_logits_probabilities_and_single_outputs_score_alike(name):
    torch.manual_seed(0)
    logit, labels = torch.randn(200, 1).round(decimals=1) + 0.05, torch.randint(2, (200,))
    pair = torch.cat([torch.zeros(200, 1), logit], dim=1)
    expected = REFERENCE[name](pair, labels)
    for outputs in (logit, logit.sigmoid(), pair.softmax(1), pair.log_softmax(1)):
        assert scores(name, outputs, labels)[1][0] == pytest.approx(expected, abs=1e-5)


def test_auroc_counts_a_tie_as_half_whatever_the_sign_of_zero():
    ratings, labels = (
        torch.tensor([-2.0, -2, -0.0, 0.0, 0.0, -0.0, 3, 3]),
        torch.tensor([0, 1, 0, 1, 0, 1, 1, 1]),
    )
    expected = metrics.roc_auc_score(labels, ratings)
    assert scores("auroc", ratings[:, None], labels)[1][0] == pytest.approx(expected)


@pytest.mark.parametrize("game", ["replay", "or", "mr", "gtg"])
def test_a_loss_that_falls_is_a_gain_and_the_parts_add_up(trained, run, game):
    result = fedworth.value(run, trained.model, TEST, game=game, metric="log_loss")
    assert result.everyone > result.nobody
    assert not result.higher_is_better
    for client, value in result.values.items():
        assert sum(result.by_class[client].values()) == pytest.approx(value)
        assert list(result.by_round[client]) == ([1, 2, 3, 4] if game in ("mr", "gtg") else [])
        assert game in ("replay", "or") or sum(result.by_round[client].values()) == pytest.approx(value)


def test_a_metric_of_ones_own(trained, run):
    def loss(outputs, labels):
        return nn.functional.cross_entropy(outputs, labels)

    loss.higher_is_better = False
    own, built_in = (fedworth.value(run, trained.model, TEST, metric=metric) for metric in (loss, "log-loss"))
    assert own.values == pytest.approx(built_in.values, abs=1e-6)
    assert (own.metric_built_in, built_in.metric_built_in) == (False, True)
    assert own.metric == "loss"
    assert all(member.test_set > 0 for member in own.members)


def test_regression(tmp_path):
    def examples(rows, seed):
        inputs = federations.blobs(rows, seed)[0]
        return inputs, inputs[:, :1] - inputs[:, 1:2]

    torch.manual_seed(0)
    model, (inputs, targets) = nn.Linear(FEATURES, 1), examples(300, 9)
    trained = federations.train(
        model, data={c: examples(100, c) for c in range(3)}, loss=nn.functional.mse_loss
    )
    run = trained.record(tmp_path / "run")
    r2, squared = (fedworth.value(run, model, (inputs, targets[:, 0]), metric=name) for name in ("r2", "mse"))
    assert r2.everyone > 0.95
    assert r2.shares == pytest.approx(squared.shares)
    with pytest.raises(FedworthError, match="use the metric r2"):
        fedworth.value(run, model, (inputs, targets))
    with pytest.raises(FedworthError, match="never varies"):
        fedworth.value(run, model, (inputs, 0 * targets), metric="r2")


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("auroc", "labels are all 0. Add rows of another class"),
        ("r2", "4 outputs and 1 targets"),
        (lambda outputs, labels: float("nan"), "returns nan"),
    ],
)
def test_a_metric_that_is_undefined_is_refused(trained, run, metric, message):
    with pytest.raises(FedworthError, match=message):
        fedworth.value(run, trained.model, (X, 0 * Y), metric=metric)


class Named(nn.Sequential):
    def forward(self, pixels, mask=None):
        return SimpleNamespace(logits=super().forward(pixels if mask is None else pixels * mask))


class TakesKeywords(nn.Sequential):
    def forward(self, pixels, **others):
        return super().forward(pixels * others["mask"])


class TakesTheDict(nn.Sequential):
    def forward(self, batch):
        return {"logits": super().forward(batch["pixels"])}


ONES = torch.ones_like(X)
ROWS = [
    {"pixels": x, "mask": ONES[0], "text": "words", "id": 5, "label": y} for x, y in zip(X, Y, strict=True)
]


@pytest.mark.parametrize(
    ("kind", "test"),
    [
        (Named, DataLoader(ROWS, batch_size=32)),
        (Named, {"pixels": X, "labels": Y}),
        (Named, ({"pixels": X, "mask": ONES}, Y)),
        (Named, TensorDataset(X, ONES, Y)),
        (Named, ((X, ONES), Y)),
        (nn.Sequential, {"image": X, "label": Y}),
        (TakesKeywords, {"pixels": X, "mask": ONES, "y": Y}),
        (Named, DataLoader([((x, ONES[0]), y) for x, y in zip(X, Y, strict=True)], batch_size=2)),
        (TakesTheDict, {"pixels": X, "y": Y}),
    ],
)
def test_batches_of_tuples_and_dicts_and_outputs_with_logits(trained, run, kind, test):
    expected = fedworth.value(run, trained.model, TEST).values
    assert fedworth.value(run, kind(*trained.model), test).values == pytest.approx(expected)


def test_kept_utilities_serve_only_the_same_run_model_metric_and_test_set(
    trained, run, tmp_path, monkeypatch
):
    asked, real = [], OneRound.predict

    def counting(game, members):
        if len(asked) == interrupt_at:
            raise KeyboardInterrupt
        asked.append(len(members))
        return real(game, members)

    def scored(**changes):
        asked.clear()
        fedworth.value(**{"run": run, "model": trained.model, "test": TEST, "game": "or"} | changes)
        return sum(asked)

    monkeypatch.setattr(OutputScorer, "batch", 5)
    monkeypatch.setattr(OneRound, "predict", counting)
    interrupt_at = 2
    with pytest.raises(KeyboardInterrupt):
        scored()
    interrupt_at = None
    shorter = federations.Trained(trained.model, trained.initial, trained.rounds[:3]).record(
        tmp_path / "shorter"
    )
    leaky = copy.deepcopy(trained.model)
    leaky[1] = nn.LeakyReLU(1e-6)
    changes = [{"run": shorter}, {"model": leaky}, {"metric": "macro-f1"}, {"test": (X + 1e-6, Y)}, {}]
    assert [scored(**change) for change in changes] == [14, 14, 14, 14, 4]
