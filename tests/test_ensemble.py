"""The ensemble's shortcuts, against scoring each mean of probabilities as if one model had given it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from fedworth.scoring import contests, ensemble, means, test_set
from fedworth.scoring.layout import Targets
from fedworth.scoring.setup import ScoringInputs, ScoringSetup
from fedworth.updates import ModelBatch
from tests.outputs import fixed_outputs

MEMBERS = 5


class Picked(nn.Module):
    """The inputs hold each member's outputs along their last axis."""

    def __init__(self, members):
        super().__init__()
        self.pick = nn.Parameter(torch.zeros(members))

    def forward(self, outputs):
        return outputs @ self.pick


def mixer(metric, logits, labels, states=None):
    """`logits` are [rows, ..., members]."""
    picks = torch.eye(logits.shape[-1])
    initial = {"pick": picks[0]}
    setup = ScoringSetup(
        ScoringInputs(Picked(len(picks)), (logits, labels), metric=metric), initial, ["pick"]
    )
    scorer = setup.scorer(ModelBatch.of(initial, {"pick": picks[:2]}, setup.roles))
    return scorer.ensemble(states or [lambda pick=pick: {"pick": pick} for pick in picks])


def classes(*size, count, axis=-1, members=MEMBERS):
    """Members who share part of their errors, so that some items are won, some lost and some contested."""
    labels = torch.randint(count, size)
    shared = 3 * nn.functional.one_hot(labels, count) + 1.5 * torch.randn(*size, count)
    logits = shared.movedim(-1, axis)[..., None]
    logits = (logits + torch.randn(*logits.shape[:-1], members)).contiguous()
    ignored = torch.rand(size) < 0.2 * (len(size) > 1)
    return logits, labels.masked_fill(ignored, -100), logits.softmax(axis if axis > 0 else -2)


def yes_or_no(*size):
    labels = torch.randint(2, size)
    logits = (2 * labels - 1 + torch.randn(size))[..., None] + torch.randn(*size, MEMBERS)
    return logits, labels, logits.sigmoid()


OUTPUTS = {
    "rows": lambda: classes(300, count=6),
    "many classes": lambda: classes(300, count=40),
    "tokens": lambda: classes(50, 7, count=40),
    "masks": lambda: classes(50, 5, 6, count=3, axis=1),
    "outlines": lambda: yes_or_no(50, 1, 5, 6),
    "two classes": lambda: yes_or_no(300),
    "several labels": lambda: yes_or_no(300, 4),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def some_weights(count=8, members=MEMBERS, density=0.5):
    chosen = (torch.rand(count, members) < density).scatter_(1, torch.randint(members, (count, 1)), True)
    return nn.functional.normalize(chosen * (0.1 + torch.rand(count, members)), p=1)


def assert_plain(found, metric, chances, labels, weights):
    expected = torch.stack([fixed_outputs(metric, chances @ each, labels).ends[1] for each in weights])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    ("kind", "metric"),
    [
        *((kind, metric) for kind in OUTPUTS for metric in ("accuracy", "macro-f1", "log-loss")),
        *(("rows", metric) for metric in ("balanced-accuracy", "auroc")),
        *((kind, "dice") for kind in ("masks", "outlines")),
        ("tokens", "brier"),
    ],
)
def test_the_scores_are_those_of_the_mean_probabilities(monkeypatch, kind, metric, in_pieces):
    if in_pieces:
        monkeypatch.setattr(test_set, "_BATCH_ROWS", 30)
        monkeypatch.setattr(ensemble, "KEPT_NUMBERS", 3000)
        monkeypatch.setattr(ensemble, "_COMPARED_NUMBERS", 5000)
        monkeypatch.setattr(contests, "_COMPARED_NUMBERS", 500)
        monkeypatch.setattr(means, "_MIXED_NUMBERS", 200)
    (logits, labels, chances), weights = OUTPUTS[kind](), some_weights(4)
    assert_plain(mixer(metric, logits, labels)(weights), metric, chances, labels, weights)


@pytest.mark.parametrize("metric", ["accuracy", "log-loss"])
def test_small_coalitions_of_a_crowd_touch_only_their_members(monkeypatch, metric):
    monkeypatch.setattr(means, "embedding_bag", picking := Mock(wraps=means.embedding_bag))
    monkeypatch.setattr(means, "_MIXED_NUMBERS", 500)
    (logits, labels, chances), weights = classes(200, count=4, members=60), some_weights(9, 60, 0.04)
    assert_plain(mixer(metric, logits, labels)(weights), metric, chances, labels, weights)
    assert picking.called


@pytest.mark.parametrize("kind", ["rows", "tokens", "outlines"])
def test_a_broken_member_breaks_only_its_own_coalitions(kind):
    logits, labels, chances = OUTPUTS[kind]()
    states = [
        lambda pick=pick: {"pick": pick} for pick in [*torch.eye(MEMBERS)[:2], torch.zeros(MEMBERS) / 0]
    ]
    found = mixer("accuracy", logits, labels, states)(torch.tensor([[0.3, 0.7, 0], [0.3, 0.6, 0.1]]))
    assert_plain(found[:1], "accuracy", chances[..., :2], labels, torch.tensor([[0.3, 0.7]]))
    assert found[1].isnan().all()


@pytest.mark.parametrize("free", [2**40, 0], ids=["room on the disk", "a full disk"])
def test_outputs_that_do_not_fit_in_memory_are_run_again_only_if_the_disk_is_full(monkeypatch, free):
    monkeypatch.setattr(test_set, "_BATCH_ROWS", 100)
    monkeypatch.setattr(ensemble, "KEPT_NUMBERS", 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    (logits, labels, chances), weights = OUTPUTS["rows"](), some_weights(3)
    states = [Mock(return_value={"pick": pick}) for pick in torch.eye(MEMBERS)]
    mixed = mixer("accuracy", logits, labels, states)
    loads = states[0].call_count
    for _ in range(2):
        assert_plain(mixed(weights), "accuracy", chances, labels, weights)
    assert states[0].call_count == loads * (1 if free else 3)


def test_only_items_that_the_members_dispute_are_contested_and_a_tie_goes_to_the_first_class():
    first = [[0.8, 0.1, 0.1], [0.1, 0.6, 0.3], [0.0, 1.0, 0.0]]
    second = [[0.5, 0.3, 0.2], [0.2, 0.3, 0.5], [0.0, 0.0, 1.0]]
    chances, targets = (
        torch.tensor([first, second]).mT,
        Targets(torch.tensor([[0, 0, 2]]), torch.arange(3), 0),
    )
    (guesses, settled), (contest,) = contests.class_contests(chances, targets, only_hits=True)
    assert (settled.rows.tolist(), contest.targets.rows.tolist()) == ([0, 1], [2])
    assert (guesses == settled.labels).flatten().tolist() == [True, False]
    assert contests.winners(contest.chances.mean(0, keepdim=True), contest.classes).item() == 1
