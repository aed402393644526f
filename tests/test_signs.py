import pytest
import torch

import fedworth
from fedworth import FedworthError, Policy
from fedworth.simulation import Training, federate
from tests import federations
from tests.federations import TEST


def echo(scale=1.0, noise=0.0):
    """Sends the last global step, and nothing in the first round."""
    seen = []

    def send(state):
        seen.append(state)
        steps = {key: state[key] - seen[-2:][0][key] for key in state}
        return {k: state[k] + scale * s + noise * s.std() * torch.randn_like(s) for k, s in steps.items()}

    return send


def valued(tmp_path, cheat, **keywords):
    trained = federations.train(federations.perceptron(), "abcz", 6, cheats={"z": cheat})
    return fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST, **keywords)


def edited(tmp_path, trained, edit):
    """The result once `edit(number, models, weights, before)` has changed each round in place."""
    rounds, before = [], trained.initial
    for number, (models, weights, after) in enumerate(trained.rounds, 1):
        start = trained.rounds[number - 2][2] if number > 1 else before
        models = {c: {k: before[k] + m[k] - start[k] for k in after} for c, m in models.items()}
        weights = dict(weights)
        edit(number, models, weights, before)
        before = federations.mean(models, weights)
        rounds.append((models, weights, before))
    run = federations.Trained(trained.model, trained.initial, rounds).record(tmp_path / "run")
    return fedworth.value(run, trained.model, TEST)


def found(result):
    return [(sign.client, sign.kind, sign.no_training) for sign in result.signs]


@pytest.mark.parametrize("game", ["replay", "or", "mr"])
@pytest.mark.parametrize(("scale", "noise"), [(1, 0), (2.5, 0), (1, 0.1), (1, 1)])
def test_an_echo_is_not_paid_until_the_policy_says(tmp_path, game, scale, noise):
    result = valued(tmp_path, echo(scale, noise), game=game)
    assert found(result) == [("z", "echo", True)]
    shared = {"equal_part": "10%"} if result.values["z"] <= 0 else {}
    with pytest.raises(
        FedworthError, match=r"'z' would be paid .* echoed earlier global steps in [45] of its 6"
    ):
        fedworth.pay(result, 100, Policy(**shared))
    paid = fedworth.pay(result, 100, Policy(**shared, rulings={"z": "pay"}))
    assert paid.amounts["z"] > 0
    assert "the policy says to pay" in paid.remarks["z"]
    for ruling in ({"rulings": {"z": "exclude"}}, {"no_training": "exclude"}):
        excluded = fedworth.pay(result, 100, Policy(**shared, **ruling))
        assert (excluded.amounts["z"], excluded.remarks["z"]) == (0, "Excluded by the policy.")


def test_an_echo_cannot_hide_behind_an_honest_id_of_its_payee(tmp_path):
    result = valued(tmp_path, echo(noise=0.1), policy=Policy(roster={"z": "a"}))
    with pytest.raises(FedworthError, match=r"'a' would be paid .* z echoed"):
        fedworth.pay(result, 100)


def test_a_free_rider_stops_nothing_unless_it_would_be_paid(tmp_path):
    result = valued(tmp_path, dict)
    assert found(result) == [("z", "no-update", True)]
    assert fedworth.pay(result, 100).amounts["z"] == 0
    with pytest.raises(FedworthError, match=r"'z' would be paid 5.00 .* unchanged in 6 of its 6 rounds"):
        fedworth.pay(result, 100, Policy(floor=5))


def test_sampling_noise_does_not_pay_a_free_rider(tmp_path):
    result = valued(tmp_path, dict, game="or")

    def with_value(value):
        rider = result.members[-1].model_copy(update={"value": value, "sampling": 0.01})
        return result.model_copy(update={"members": (*result.members[:-1], rider)})

    payout = fedworth.pay(with_value(0.009), 100)
    assert payout.amounts["z"] == 0
    assert "within sampling error" in payout.remarks["z"]
    with pytest.raises(FedworthError, match="'z' would be paid"):
        fedworth.pay(with_value(0.011), 100)


def test_copies_in_one_round_are_both_shown_and_both_paid(trained, tmp_path):
    def copy(number, models, weights, before):
        models["d"] = {
            k: before[k] + 1.5 * (t - before[k]) + 1e-5 * torch.randn_like(t) for k, t in models["a"].items()
        }

    result = edited(tmp_path, trained, copy)
    assert [(s.client, s.kind, s.other) for s in result.signs] == [("a", "copy", "d"), ("d", "copy", "a")]
    assert fedworth.pay(result, 100).amounts == fedworth.pay(result.values, 100).amounts


def test_a_late_copy_shows_who_copied(trained, tmp_path):
    updates = []

    def copy(number, models, weights, before):
        models["d"] = {k: t + updates[-1][k] for k, t in before.items()} if updates else before
        updates.append({k: t - before[k] for k, t in models["a"].items()})

    signs = found(edited(tmp_path, trained, copy))
    assert ("d", "copy", True) in signs
    assert {client for client, *_ in signs} == {"d"}


def test_odd_weights_are_shown_and_change_no_amount(trained, tmp_path):
    def inflate(number, models, weights, before):
        weights["a"] *= 5 if number == 3 else 1
        weights["b"] *= 20

    result = edited(tmp_path, trained, inflate)
    assert found(result) == [("a", "weight-jump", False), ("b", "weight-outlier", False)]
    assert "120 in round 2, and 600 in round 3" in result.signs[0].evidence
    assert fedworth.pay(result, 100).amounts == fedworth.pay(result.values, 100).amounts


def test_weights_given_as_parts_do_not_jump_with_the_turnout(tmp_path):
    def as_parts(number, models, weights, before):
        total = sum(weights.values())
        weights.update({client: weight / total for client, weight in weights.items()})

    trained = federations.train(federations.perceptron(), present=lambda c, round_: round_ != 2 or c == "a")
    assert not edited(tmp_path, trained, as_parts).signs


@pytest.mark.parametrize("split", ["iid", "dirichlet-0.5"])
@pytest.mark.parametrize(
    "training",
    [
        Training(rounds=1, epochs=1, rate=0.1),
        Training(rounds=8, epochs=1, batch=2000, rate=1e-4),
        Training(rounds=8, epochs=1, rate=1e-3),
        Training(rounds=8, epochs=1, rate=0.1, turnout=0.4),
    ],
    ids=["one round", "tiny full-batch steps", "small steps", "partial turnout"],
)
def test_honest_runs_are_never_refused(tmp_path, split, training):
    run = federate("digits", split, 5, training=training).record(tmp_path / "run")
    result = fedworth.value(run, game="or", metric="log-loss")
    assert sum(fedworth.pay(result, 100, Policy(equal_part="50%")).amounts.values()) == 100


def test_an_honest_late_joiner_is_not_refused(tmp_path):
    trained = federations.train(federations.perceptron(), present=lambda c, round_: c != "d" or round_ == 3)
    assert not fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST).signs


@pytest.mark.parametrize("seed", range(5))
def test_a_sender_of_noise_is_known_for_one(tmp_path, seed):
    generator = torch.Generator().manual_seed(100 + seed)

    def send(state):
        return {key: t + 0.02 * torch.randn(t.shape, generator=generator) for key, t in state.items()}

    assert found(valued(tmp_path, send, game="or")) == [("z", "no-update", True)]
