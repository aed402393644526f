"""Blend, corrected replay, the baseline and the method's margin."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedworth
from fedworth import FedworthError, Policy
from fedworth.simulation import Retrain, Training, federate
from tests import federations
from tests.federations import CLASSES, FEATURES, TEST, Trained, shapley_by_permutations
from tests.test_functions import at_sites, evaluate
from tests.test_games import plain_replay

X, Y = TEST


@pytest.fixture(scope="module")
def solos(trained):
    data = {client: federations.skewed(place) for place, client in enumerate("abcd")}
    return {c: federations.train(trained.model, data={c: data[c]}).rounds[-1][2] for c in data}


@pytest.fixture
def record(trained, solos, tmp_path):
    names = itertools.count()

    def of(solos=solos, trained=trained, hidden=False, **terms):
        path = tmp_path / f"run-{next(names)}"
        with fedworth.Recorder(path, trained.initial, **terms) as recorder:
            for client, state in solos.items():
                recorder.add_solo(client, state, rounds=len(trained.rounds))
            for models, weights, aggregate in trained.rounds:
                recorder.add_round(None if hidden else models, weights, aggregate)
        return path

    return of


def dominance(trained, members):
    weights = trained.rounds[0][1]
    among_all = {c: weight / sum(weights.values()) for c, weight in weights.items()}
    shares = {c: weights[c] / sum(weights[m] for m in members) for c in members}
    return shares, {c: (shares[c] - among_all[c]) / (1 - among_all[c]) for c in members}


def plain_blend(trained, solos, members, outputs=True):
    if not members:
        return trained.accuracy(trained.initial)
    everyone, (shares, parts) = trained.accuracy(trained.rounds[-1][2]), dominance(trained, members)
    of_scores = everyone + sum(part * (trained.accuracy(solos[c]) - everyone) for c, part in parts.items())
    mean = sum(
        share * torch.func.functional_call(trained.model, solos[c], X).softmax(1)
        for c, share in shares.items()
    )
    of_outputs = (mean.argmax(1) == Y).double().mean().item()
    return max(of_scores, of_outputs) if outputs and len(members) < 4 else of_scores


@pytest.mark.parametrize("terms", [{"server": "other"}, {"hidden": True}])
def test_a_run_that_cannot_be_replayed_is_valued_by_blend(trained, solos, record, terms):
    run = record(**terms)
    result = fedworth.value(run, trained.model, TEST, policy=Policy(game="auto", baseline="initial"))
    assert result.game == "blend"
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: plain_blend(trained, solos, s), "abcd")
    )
    assert fedworth.verify(result, pot=100, run=run, model=trained.model, test=TEST).rescored
    with pytest.raises(FedworthError, match=r"cannot be replayed.*Use the game blend"):
        fedworth.value(run, trained.model, TEST, game="or")
    with pytest.raises(FedworthError, match=r"cannot be replayed.*add_solo"):
        fedworth.value(record({}, **terms), trained.model, TEST)


def test_blend_through_evaluate_takes_the_mean_of_scores(trained, solos, record):
    expected = shapley_by_permutations(lambda s: plain_blend(trained, solos, s, outputs=False), "abcd")
    for function in (evaluate, at_sites):
        assert fedworth.value(record(), evaluate=function, game="blend").values == pytest.approx(expected)


def test_blend_gives_the_same_values_when_the_outputs_do_not_fit_in_memory(trained, record, monkeypatch):
    run = record()
    expected = fedworth.value(run, trained.model, TEST, game="blend", metric="log-loss").values
    monkeypatch.setattr("fedworth.scoring.ensemble.KEPT_NUMBERS", 0)
    assert fedworth.value(run, trained.model, TEST, game="blend", metric="log-loss").values == pytest.approx(
        expected
    )


def test_corrected_replay_is_its_definition(trained, solos, record):
    nobody, everyone = trained.accuracy(trained.initial), trained.accuracy(trained.rounds[-1][2])
    alone = {c: trained.accuracy(state) for c, state in solos.items()}
    surprises = {c: alone[c] - plain_replay(trained, {c}) for c in solos}
    lean = 3 * math.sqrt(np.mean(np.square(list(surprises.values())))) / (everyone - nobody)
    assert 0 < lean < 1

    def utility(members):
        if not members:
            return nobody
        replayed = plain_replay(trained, members)
        corrected = replayed + sum(
            part**1.5 * surprises[c] for c, part in dominance(trained, members)[1].items()
        )
        corrected = min(corrected, max(replayed, everyone, *alone.values()))
        return lean * plain_blend(trained, solos, members) + (1 - lean) * corrected

    result = fedworth.value(record(), trained.model, TEST, baseline="initial")
    assert result.values == pytest.approx(shapley_by_permutations(utility, "abcd"), abs=1e-8)
    assert result.alone == pytest.approx(alone)
    assert result.gained == pytest.approx({c: everyone - score for c, score in alone.items()})
    assert all(sum(m.by_class.values()) == pytest.approx(m.value) for m in result.members)


@pytest.mark.parametrize("game", ["or", "mr", "gtg"])
def test_solo_runs_do_not_change_the_published_games(trained, record, run, game):
    with_solos, without = (fedworth.value(each, trained.model, TEST, game=game) for each in (record(), run))
    assert with_solos.values == without.values
    assert (len(with_solos.alone), without.alone) == (4, {})


@pytest.mark.parametrize("game", ["replay", "blend"])
def test_withholding_a_solo_run_gains_nothing_and_stops_pay(trained, solos, record, game):
    poor = solos | {"d": {key: (t + 3 * trained.initial[key]) / 4 for key, t in solos["d"].items()}}
    honest = fedworth.value(record(poor), trained.model, TEST, game=game)
    withheld = fedworth.value(record({c: solos[c] for c in "abc"}), trained.model, TEST, game=game)
    assert withheld.values["d"] < honest.values["d"]
    assert withheld.utilities["8"] == withheld.nobody
    assert "d" not in withheld.alone
    with pytest.raises(FedworthError, match="'d'"):
        fedworth.pay(withheld, 100)


@pytest.mark.parametrize("game", ["replay", "blend"])
def test_no_weight_is_worth_nothing_and_a_single_member_takes_the_gain(trained, solos, record, game):
    rounds = [(m | {"z": m["a"]}, weights | {"z": 0}, after) for m, weights, after in trained.rounds]
    result = fedworth.value(record(trained=replace(trained, rounds=rounds)), trained.model, TEST, game=game)
    assert result.intervals["z"] == pytest.approx((0, 0), abs=1e-12)
    single = federations.train(trained.model, "a")
    result = fedworth.value(record({"a": solos["a"]}, single), trained.model, TEST, game=game)
    assert result.share_intervals == {"a": pytest.approx((1, 1))}


@pytest.mark.parametrize("terms", [{}, {"server": "other"}, {"hidden": True}])
def test_a_member_that_never_trains_is_paid_nothing_without_a_stop(trained, solos, record, terms):
    idle = federations.train(trained.model, cheats={"d": dict})
    result = fedworth.value(record(solos | {"d": trained.initial}, idle, **terms), trained.model, TEST)
    assert fedworth.pay(result, 100).amounts["d"] == 0


def test_a_payee_of_several_ids_has_an_estimated_score_alone(trained, record):
    result = fedworth.value(record(), trained.model, TEST, policy=Policy(roster={"b": "a"}))
    assert [member.alone_is_estimate for member in result.members] == [True, False, False]
    assert result.alone["a"] == result.utilities["1"]


@pytest.mark.parametrize("metric", ["accuracy", "log-loss"])
@pytest.mark.parametrize("game", ["replay", "or", "mr"])
@pytest.mark.parametrize("linear", [False, True])
def test_an_enormous_update_with_a_tiny_weight_blocks_nobody(tmp_path, linear, game, metric):
    torch.manual_seed(0)
    trained = federations.train(nn.Linear(FEATURES, CLASSES) if linear else federations.perceptron(), "abc")
    huge = {key: 1e25 * torch.randn_like(tensor) for key, tensor in trained.initial.items()}
    rounds = [
        (models | {"z": huge}, weights | {"z": 1e-40}, after) for models, weights, after in trained.rounds
    ]
    run = replace(trained, rounds=rounds).record(tmp_path / "run")
    result = fedworth.value(run, trained.model, TEST, game=game, metric=metric)
    paid = fedworth.pay(result, 100, Policy(game=game, no_training="exclude")).amounts
    assert sum(paid[client] for client in "abc") == 100
    assert game == "mr" or min(paid[client] for client in "abc") > 15
    assert fedworth.verify(result, run=run, model=trained.model, test=TEST).rescored
    if metric == "log-loss":
        assert result.non_finite == ("8",)
        assert result.utilities["8"] == min(score for name, score in result.utilities.items() if name != "8")
        assert [sign.client for sign in result.signs if sign.kind == "non-finite"] == ["z"]


@pytest.mark.parametrize("game", ["replay", "or", "mr"])
def test_the_baseline_changes_only_the_empty_coalition(trained, run, game):
    commonest, initial = Y.bincount().max().item() / len(Y), trained.accuracy(trained.initial)
    first = fedworth.value(run, trained.model, TEST, game=game, baseline="initial")
    for baseline, nobody in {"chance": commonest, "auto": max(commonest, initial), 0.5: 0.5, "0": 0}.items():
        result = fedworth.value(run, trained.model, TEST, game=game, baseline=baseline)
        assert result.utilities == pytest.approx(first.utilities | {"0": nobody})
        for member in result.members:
            assert sum(member.by_class.values()) == pytest.approx(member.value)
            assert game != "mr" or sum(member.by_round.values()) == pytest.approx(member.value)


def test_a_baseline_is_in_the_metrics_units_and_binds_under_a_policy(trained, run):
    result = fedworth.value(run, trained.model, TEST, metric="log-loss", policy=Policy(baseline=2))
    assert (result.baseline, result.nobody) == (2, -2)
    with pytest.raises(FedworthError, match=r"policy's baseline is 2\.0, not initial"):
        fedworth.value(run, trained.model, TEST, baseline="initial", policy=Policy(baseline=2))
    with pytest.raises(FedworthError, match="its baseline is chance"):
        fedworth.pay(result, 100, Policy(baseline="chance"))
    with pytest.raises(FedworthError, match=r'did not beat the baseline.*baseline="initial"'):
        fedworth.pay(fedworth.value(run, trained.model, TEST, baseline=0.99), 100)


def test_an_unlucky_initial_model_does_not_enlarge_the_gain(tmp_path):
    (inputs, labels), model = federations.blobs(300, 9, classes=2), nn.Linear(FEATURES, 1)
    right = {
        "weight": (inputs[labels == 1].mean(0) - inputs[labels == 0].mean(0))[None],
        "bias": torch.zeros(1),
    }
    wrong = {key: -tensor for key, tensor in right.items()}
    run = Trained(model, wrong, [({"a": right}, {"a": 1}, right)]).record(tmp_path / "run")
    result = fedworth.value(run, model, (inputs, labels), metric="auroc")
    assert result.initial < 0.1
    assert result.nobody == 0.5


def test_ranges_hold_retraining_and_solo_runs_narrow_them(tmp_path):
    held = {True: [], False: []}
    for seed, split in enumerate(
        ["heavy-noise", "shards", "size-skew", "dirichlet-0.5", "unique-classes"] * 2
    ):
        federation = federate("digits", split, 5, training=Training(rounds=8, epochs=2, rate=0.2), seed=seed)
        truth = fedworth.shapley(Retrain(federation))
        results = {
            solo: fedworth.value(federation.record(tmp_path / f"{seed}{solo}", solo=solo)) for solo in held
        }
        for solo, result in results.items():
            held[solo] += [
                low <= truth.shares[c] <= high for c, (low, high) in result.share_intervals.items()
            ]
        assert results[True].members[0].share.method < results[False].members[0].share.method
        assert (results[True].notes, "solo runs would narrow" in results[False].notes[0]) == ((), True)
        assert not any(member.method for member in truth.members)
    assert min(map(np.mean, held.values())) >= 0.9
