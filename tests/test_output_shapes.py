"""Tokens, pixels, voxels and several labels in a row, against other libraries' metrics."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch.nn import functional
from torchmetrics.functional.segmentation import dice_score, mean_iou
from torchmetrics.functional.text import perplexity

from fedworth import FedworthError
from fedworth.scoring import layout, survey
from tests.outputs import fixed_outputs, score


@pytest.fixture(autouse=True, params=["at once", "in chunks"])
def _chunks(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "in chunks":
        monkeypatch.setattr(layout, "_CHUNK", 150)
        monkeypatch.setattr(survey, "_KEPT_NUMBERS", 0)


def tokens(rows=50, length=7, words=11):
    labels = torch.randint(words, (rows, length))
    logits = torch.randn(rows, length, words) + 2 * functional.one_hot(labels, words)
    return logits, labels.masked_fill(torch.rand(rows, length) < 0.3, -100)


def masks(*size, classes=3, rows=12):
    labels = torch.randint(classes, (rows, *size))
    return (torch.randn(rows, *size, classes) + functional.one_hot(labels)).movedim(-1, 1), labels


def test_tokens_count_unless_their_label_is_minus_100():
    logits, labels = tokens()
    counted, rest = labels != -100, fixed_outputs("log-loss", logits, labels).test.folds != 3
    assert score("perplexity", logits, labels) == pytest.approx(perplexity(logits, labels, -100).item(), 1e-5)
    for outputs in (logits, logits.mT, logits.softmax(2)):
        found = -fixed_outputs("log-loss", outputs, labels).ends[1]
        assert found[0] == pytest.approx(functional.cross_entropy(logits.mT, labels).item(), 1e-5)
        assert found[4] == pytest.approx(functional.cross_entropy(logits[rest].mT, labels[rest]).item(), 1e-5)
    flat, truth = logits[counted], labels[counted]
    for name, expected in {
        "accuracy": metrics.accuracy_score(truth, flat.argmax(1)),
        "macro-f1": metrics.f1_score(truth, flat.argmax(1), average="macro"),
        "auroc": metrics.roc_auc_score(truth, flat.double().softmax(1), multi_class="ovr"),
    }.items():
        assert score(name, logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["log-loss", "accuracy", "brier"])
def test_an_ensemble_scores_the_mean_of_its_models_probabilities(metric):
    logits, labels = tokens()
    scorer = fixed_outputs(metric, logits, labels)
    mixed = scorer.ensemble(
        [lambda scale=scale: {"scale": torch.tensor(scale)} for scale in (1.0, -2.0, torch.nan)]
    )
    found = mixed(torch.tensor([[0.4, 0.6, 0], [0.5, 0.4, 0.1]]))
    mean = 0.4 * logits.softmax(2) + 0.6 * (-2 * logits).softmax(2)
    assert found[0].tolist() == pytest.approx(fixed_outputs(metric, mean, labels).ends[1].tolist(), abs=1e-5)
    assert found[1].isnan().all()


def test_batches_may_differ_in_length_and_one_of_them_settles_the_layout():
    batches = [tokens(20, 11), tokens(9, 4), tokens(1, 1)]
    flat = [torch.cat([part.flatten(0, 1) for part in parts]) for parts in zip(*batches, strict=True)]
    assert score("log-loss", batches) == pytest.approx(functional.cross_entropy(*flat).item(), 1e-5)


@pytest.mark.parametrize("size", [(6, 8), (4, 5, 6)], ids=["pixels", "voxels"])
def test_dice_and_iou_are_those_of_torchmetrics(size):
    logits, labels = masks(*size)
    hot = [functional.one_hot(each).movedim(-1, 1) for each in (logits.argmax(1), labels)]
    expected = {
        "dice": dice_score(*hot, 3, include_background=False, average="none").mean().item(),
        "iou": mean_iou(*hot, 3, include_background=False, per_class=True).mean().item(),
    }
    forms = [
        (logits, labels),
        (logits, labels[:, None].byte()),
        (logits, hot[1].float()),
        (logits.movedim(1, -1).softmax(-1), labels),
    ]
    for name, (outputs, truth) in itertools.product(expected, forms):
        found = fixed_outputs(name, outputs, truth).ends[1]
        assert found[0] == pytest.approx(expected[name])
        assert found[-2:].sum() == pytest.approx(found[0])


def test_one_channel_is_the_foreground_and_empty_against_empty_scores_one():
    labels = torch.tensor([[[1, 1], [0, 0]], [[0, 0], [0, 0]], [[1, 0], [0, 0]]])
    logits = torch.tensor([[[2.0, -1], [3, -1]], [[-1, -1], [-1, 0]], [[-1, -1], [-1, -1]]])
    forms = [logits, logits[:, None], logits[..., None].sigmoid(), logits.flatten(1)]
    for outputs in forms:
        truth = labels.view_as(outputs).bool()
        assert score("dice", outputs, truth) == pytest.approx((1 / 2 + 1 + 0) / 3)
        assert score("iou", outputs, truth) == pytest.approx((1 / 3 + 1 + 0) / 3)


def test_channels_that_overlap_are_each_a_foreground():
    logits, labels = torch.randn(10, 3, 6, 6), torch.rand(10, 3, 6, 6) < 0.5
    expected = dice_score((logits > 0).long(), labels.long(), 3, average="none").mean().item()
    assert score("dice", logits, labels) == pytest.approx(expected)
    assert score("dice", logits.movedim(1, -1), labels.movedim(1, -1)) == pytest.approx(expected)


def test_several_labels_in_a_row():
    labels = (torch.rand(300, 4) < torch.tensor([0.1, 0.3, 0.5, 0.7])).float()
    logits = (torch.randn(300, 4) + 2 * labels - 1).round(decimals=1)
    chances = logits.double().sigmoid()
    for name, expected in {
        "accuracy": 1 - metrics.hamming_loss(labels, logits > 0),
        "macro-f1": metrics.f1_score(labels, logits > 0, average="macro"),
        "auroc": metrics.roc_auc_score(labels, chances),
        "average-precision": metrics.average_precision_score(labels, chances),
        "log-loss": metrics.log_loss(labels.flatten(), chances.flatten()),
        "brier": metrics.brier_score_loss(labels.flatten(), chances.flatten()),
    }.items():
        assert score(name, logits, labels) == pytest.approx(expected, 1e-5), name
        assert score(name, logits.sigmoid(), labels) == pytest.approx(expected, 1e-5), name

    known = torch.rand(300, 4) < 0.8
    by_label = [metrics.roc_auc_score(labels[known[:, c], c], logits[known[:, c], c]) for c in range(4)]
    assert score("auroc", logits, labels.where(known, -100)) == pytest.approx(np.mean(by_label))
    assert score("accuracy", logits, labels.where(known, -100)) == pytest.approx(
        ((logits > 0) == labels)[known].double().mean().item()
    )


def test_regression_on_pixels():
    outputs, targets = torch.randn(2, 9, 1, 5, 6)
    assert score("absolute-error", outputs, targets[:, 0]) == pytest.approx(
        (outputs - targets).abs().mean().item()
    )
    assert score("r2", outputs, targets) == pytest.approx(
        metrics.r2_score(targets.flatten(), outputs.flatten()), 1e-5
    )


def test_an_ambiguous_layout_is_refused_with_the_way_to_state_it():
    logits, labels = tokens(length=11)
    with pytest.raises(FedworthError, match=r"ambiguous .* class_axis=1 or class_axis=-1"):
        score("log-loss", logits, labels)
    for axis, outputs in [(-1, logits.mT), (2, logits.mT), (1, logits)]:
        expected = functional.cross_entropy(outputs, labels).item()
        assert score("log-loss", logits, labels, class_axis=axis) == pytest.approx(expected, 1e-5)
    cube = torch.rand(5, 4, 4, 4) < 0.5
    with pytest.raises(FedworthError, match="class_axis='none'"):
        score("dice", cube.float() - 0.5, cube)
    assert score("dice", cube.float() - 0.5, cube, class_axis="none") == 1


@pytest.mark.parametrize(
    ("metric", "change", "message"),
    [
        (
            "dice",
            lambda logits, labels: (logits, labels.where(labels > 0, 255)),
            "label 255.* -100 is left out",
        ),
        ("dice", lambda logits, labels: (logits[..., 0, 0], labels[:, 0, 0]), "needs a mask for each row"),
        ("accuracy", lambda logits, labels: (logits, labels[:, :5]), "do not fit the test set"),
        ("accuracy", lambda logits, labels: (logits, 0 * labels - 100), "nothing to score"),
        ("c-index", lambda logits, labels: (logits, labels), "one output for each row"),
    ],
)
def test_what_does_not_fit_is_refused(metric, change, message):
    with pytest.raises(FedworthError, match=message):
        score(metric, *change(*masks(6, 8)))


def survival(rows=120):
    times, events = torch.randint(1, 30, (rows,)).float(), (torch.rand(rows) < 0.7).float()
    return (torch.randn(rows) - times / 10).round(decimals=1), times, events


def test_the_c_index_counts_comparable_pairs():
    risks, times, events = survival()

    def by_pairs(kept):
        pairs = [
            (np.sign(float(risks[i] - risks[j])) + 1) / 2
            for i, j in itertools.permutations(kept, 2)
            if events[i] and (times[i] < times[j] or (times[i] == times[j] and not events[j]))
        ]
        return np.mean(pairs)

    scorer = fixed_outputs("c-index", risks, torch.stack([times, events], 1))
    assert scorer.ends[1, 0] == pytest.approx(by_pairs(range(120)))
    assert scorer.ends[1, 6] == pytest.approx(by_pairs((scorer.test.folds != 5).nonzero().flatten().tolist()))
    assert score("c-index", risks[:, None], torch.stack([events, times], 1)) == scorer.ends[1, 0]
    assert scorer.chance()[0] == 0.5


@pytest.mark.frameworks
def test_the_c_index_is_that_of_lifelines():
    from lifelines.utils import concordance_index

    risks, times, events = survival(500)
    expected = concordance_index(times, -risks, events)
    assert score("c-index", risks, torch.stack([times, events], 1)) == pytest.approx(expected)
    assert score("c-index", risks, times) == pytest.approx(concordance_index(times, -risks))


@pytest.mark.parametrize(
    ("theirs", "ours", "classes"),
    [
        (metrics.accuracy_score, "accuracy", 4),
        (partial(metrics.f1_score, average="macro"), "macro-f1", 4),
        (metrics.get_scorer("neg_log_loss"), "log-loss", 4),
        (metrics.log_loss, "log-loss", 4),
        (metrics.roc_auc_score, "auroc", 2),
        (metrics.brier_score_loss, "brier", 2),
        (metrics.average_precision_score, "average-precision", 2),
        (metrics.mean_absolute_error, "absolute-error", 0),
        (metrics.r2_score, "r2", 0),
        (torchmetrics.Accuracy("multiclass", num_classes=4), "accuracy", 4),
        (partial(torchmetrics.functional.accuracy, task="multiclass", num_classes=4), "accuracy", 4),
        (torchmetrics.MeanSquaredError(), "squared-error", 0),
        (torchmetrics.functional.mean_absolute_error, "absolute-error", 0),
    ],
)
def test_other_libraries_metrics_are_taken_as_they_are(theirs, ours, classes):
    labels = torch.randint(classes, (200,)).double() if classes else torch.randn(200)
    outputs = torch.randn(200, classes or 1)
    found, expected = (fixed_outputs(metric, outputs, labels) for metric in (theirs, ours))
    assert found.ends[1, 0] == pytest.approx(expected.ends[1, 0].item(), 1e-5)
    assert found.ends[1, 1:].std() > 0
    assert not found.provenance.metric_built_in


def test_other_metrics_on_tokens():
    logits, labels = tokens()
    expected = score("perplexity", logits, labels)
    assert score(torchmetrics.text.Perplexity(-100), logits, labels) == pytest.approx(expected, 1e-5)
    assert score(lambda *pair: perplexity(*pair, -100), logits, labels) == pytest.approx(expected, 1e-5)
    assert score(metrics.accuracy_score, logits, labels) == pytest.approx(score("accuracy", logits, labels))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("accuracy", 0.6), ("balanced-accuracy", 1 / 3), ("auroc", 0.5), ("macro-f1", 0.25), ("brier", -0.54)],
)
def test_the_best_constant_prediction(metric, expected):
    labels = torch.tensor([0, 1, 1, 1, 1, 1, 1, 2, 2, 2] * 10)
    for outputs in (torch.randn(100, 3), torch.randn(100, 3).softmax(1)):
        assert fixed_outputs(metric, outputs, labels).chance()[0] == pytest.approx(expected, 1e-5)


def test_the_best_constant_number_and_mask():
    targets = torch.tensor([0.0, 0, 0, 1, 9])
    for metric, expected in {"r2": 0, "absolute-error": -2, "squared-error": -12.4}.items():
        assert fixed_outputs(metric, torch.randn(5), targets).chance()[0] == pytest.approx(expected, abs=1e-5)
    quarter = torch.tensor([[1, 0], [0, 0]]).expand(5, 1, 2, 2)
    assert fixed_outputs("dice", torch.randn(5, 1, 2, 2), quarter).chance()[0] == pytest.approx(0.4)
