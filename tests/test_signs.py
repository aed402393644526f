import numpy as np
import pytest
import torch
from scipy.optimize import isotonic_regression
from torch import nn

import fedworth
from fedworth import FedworthError, Policy
from fedworth.audit import warning_signs
from fedworth.audit.matching import rising_fit
from fedworth.simulation import Training, federate
from fedworth.updates import History, TensorRoles, matrix
from tests import federations
from tests.federations import FEATURES, TEST


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(1)


def noise(spread, like):
    return spread * torch.randn_like(like)


def fixed_noise(like):
    return 0.01 * torch.randn(like.shape, generator=torch.Generator().manual_seed(like.numel()))


def sending(update):
    """A cheat whose update of each tensor is `update(global steps so far, tensor)`. The first step is 0."""
    seen = []

    def send(state):
        seen.append(state)
        pairs = list(zip([seen[0], *seen], seen, strict=False))
        return {k: t + update([after[k] - before[k] for before, after in pairs], t) for k, t in state.items()}

    return send


def echo(scale=1.0, loudness=0.0):
    return sending(lambda steps, t: scale * steps[-1] + noise(loudness * steps[-1].std(), t))


def federation(cheat, rounds=6, model=None, **keywords):
    cheats = {"z": cheat} if cheat else None
    return federations.train(model or federations.perceptron(), "abcz", rounds, cheats=cheats, **keywords)


def valued(tmp_path, cheat, **keywords):
    trained = federation(cheat)
    return fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST, **keywords)


def audited(path):
    run = fedworth.Run(path)
    return warning_signs(History(run, TensorRoles(list(run.shapes), [], torch.float32)))


def found(signs):
    return [(sign.client, sign.kind, sign.can_stop_pay) for sign in signs]


def edited(trained, edit):
    """The federation once `edit(number, models, weights, before)` has changed each round in place."""
    rounds, before = [], trained.initial
    for number, (models, weights, after) in enumerate(trained.rounds, 1):
        start = trained.rounds[number - 2][2] if number > 1 else before
        models = {c: {k: before[k] + m[k] - start[k] for k in after} for c, m in models.items()}
        weights = dict(weights)
        edit(number, models, weights, before)
        before = federations.mean(models, weights)
        rounds.append((models, weights, before))
    return federations.Trained(trained.model, trained.initial, rounds)


NOISES = {
    "a model of zeros": lambda steps, t: -t,
    "a larger model": lambda steps, t: t / 20,
    "a random model": lambda steps, t: noise(0.05, t) - t,
    "faint noise": lambda steps, t: noise(0.005, t),
    "loud noise": lambda steps, t: noise(0.1, t),
    "uniform noise": lambda steps, t: 0.02 * torch.rand_like(t),
    "the same noise": lambda steps, t: fixed_noise(t),
    "sparse noise": lambda steps, t: noise(0.05, t) * (torch.rand_like(t) < 0.1),
    "an echo under loud noise": lambda steps, t: steps[-1] + noise(0.03, t),
}
ECHOES = {
    "plain": lambda steps, t: steps[-1],
    "scaled": lambda steps, t: 2.5 * steps[-1],
    "scaled by layer": lambda steps, t: (0.5 + torch.rand(())) * steps[-1],
    "clipped": lambda steps, t: steps[-1].clamp(-steps[-1].abs().mean(), steps[-1].abs().mean()),
    "of signs": lambda steps, t: 0.01 * steps[-1].sign(),
    "of a mix for each layer": lambda steps, t: steps[-1] + torch.rand(()) * steps[-2:][0] / 3,
    "with fresh noise": lambda steps, t: steps[-1] + noise(0.1 * steps[-1].abs().mean(), t),
    "with the same noise": lambda steps, t: 1.5 * steps[-1] + fixed_noise(t) / 10,
    "with noise in proportion": lambda steps, t: steps[-1] * (1 + noise(0.3, t)),
    "of a mix of steps": lambda steps, t: sum(step / (1 + at) for at, step in enumerate(steps[::-1])) / 2,
}


@pytest.mark.parametrize("only_last", [False, True])
@pytest.mark.parametrize("cheat", NOISES)
def test_noise_shows_no_training(tmp_path, cheat, only_last):
    trained = federation(sending(NOISES[cheat]), present=lambda c, t: c != "z" or not only_last or t == 5)
    assert found(audited(trained.record(tmp_path / "run"))) == [("z", "unproven", True)]


@pytest.mark.parametrize("cheat", ECHOES)
def test_an_echo_is_known_for_one(tmp_path, cheat):
    trained = federation(sending(ECHOES[cheat]))
    assert found(audited(trained.record(tmp_path / "run"))) == [("z", "echo", True)]


def test_one_round_of_training_does_not_excuse_echoes_after_it(tmp_path):
    steps = []

    def once(number, models, weights, before):
        steps.append(before)
        if number > 1:
            models["z"] = {k: 2 * t - steps[-2][k] + noise(1e-4, t) for k, t in before.items()}

    trained = edited(federation(None), once)
    assert found(audited(trained.record(tmp_path / "run"))) == [("z", "echo", True)]


@pytest.mark.parametrize(
    ("cheat", "kind"),
    [
        (None, None),
        (NOISES["faint noise"], "unproven"),
        (NOISES["the same noise"], "unproven"),
        (ECHOES["with fresh noise"], "echo"),
    ],
)
def test_a_linear_model_of_21_parameters(tmp_path, cheat, kind):
    def loss(outputs, labels):
        return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], (labels < 2).float())

    trained = federation(cheat and sending(cheat), 12, nn.Linear(FEATURES, 1), loss=loss)
    assert found(audited(trained.record(tmp_path / "run"))) == [("z", kind, True)] * bool(kind)


@pytest.mark.parametrize("game", ["replay", "or", "mr"])
def test_an_echo_is_not_paid_until_the_policy_says(tmp_path, game):
    result, shared = valued(tmp_path, echo(1, 0.1), game=game), {"equal_part": "10%", "game": game}
    with pytest.raises(
        FedworthError, match=r"'z' would be paid .* echoed earlier global steps in 5 of its 6"
    ):
        fedworth.pay(result, 100, Policy(**shared))
    paid = fedworth.pay(result, 100, Policy(**shared, rulings={"z": "pay"}))
    assert paid.amounts == fedworth.pay(result.values, 100, Policy(**shared)).amounts
    assert "the policy says to pay" in paid.remarks["z"]


def test_the_evidence_gives_both_figures_and_names_nobody_else(tmp_path):
    (sign,) = audited(federation(sending(NOISES["faint noise"])).record(tmp_path / "run"))
    own, chance, others = (float(word.rstrip("%.")) for word in sign.evidence.split() if "%" in word)
    assert (chance, sign.other) == (0, None)
    assert own < 3 < 10 < others


def test_a_free_rider_stops_nothing_unless_it_would_be_paid(tmp_path):
    result = valued(tmp_path, dict)
    assert found(result.signs) == [("z", "no-update", True)]
    assert fedworth.pay(result, 100).amounts["z"] == 0
    with pytest.raises(FedworthError, match=r"'z' would be paid 5.00 .* unchanged in 6 of its 6 rounds"):
        fedworth.pay(result, 100, Policy(floor=5))


def test_an_update_outside_the_sampled_parameters_is_not_taken_for_none(tmp_path):
    def nudge(state):
        weight = state["0.weight"].clone()
        weight[0, 0] += 1
        return state | {"0.weight": weight}

    trained = federation(nudge, 2, federations.perceptron(2000))
    assert found(audited(trained.record(tmp_path / "run"))) == [("z", "unproven", True)]


def test_a_run_that_is_read_from_its_files_gives_the_same_signs(tmp_path, monkeypatch):
    path = federation(echo(1, 0.1), 4, federations.perceptron(400)).record(tmp_path / "run")
    expected = audited(path)
    monkeypatch.setattr(matrix, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("fedworth.updates.stored.BLOCK_NUMBERS", 1)
    assert audited(path) == expected != ()


@pytest.mark.parametrize("weight", [1e-30, 1e-3])
def test_a_huge_update_with_a_tiny_weight_hides_nobody_else(tmp_path, weight):
    def huge(number, models, weights, before):
        if number == 4:
            models["y"], weights["y"] = {k: noise(1e25, t) for k, t in before.items()}, weight

    trained = edited(federation(None, 4), huge)
    assert found(audited(trained.record(tmp_path / "run"))) == [("y", "unproven", True)]


def test_a_huge_update_does_not_make_the_others_too_small_to_compare_with(tmp_path):
    generator, state = torch.Generator().manual_seed(0), {"w": torch.zeros(300)}
    shared, *own = torch.randn(4, 300, generator=generator)
    models = {"a": {"w": shared + own[0]}, "b": {"w": shared + own[1]}, "z": {"w": 1e25 * own[2]}}
    with fedworth.Recorder(tmp_path / "run", state, server="other") as recorder:
        recorder.add_round(models, dict.fromkeys(models, 1), {"w": shared})
    assert found(audited(tmp_path / "run")) == [("z", "unproven", True)]


def test_copies_in_one_round_are_both_shown_and_both_paid(trained, tmp_path):
    def copy(number, models, weights, before):
        models["d"] = {k: before[k] + 1.5 * (t - before[k]) + noise(1e-5, t) for k, t in models["a"].items()}

    result = fedworth.value(edited(trained, copy).record(tmp_path / "run"), trained.model, TEST)
    assert [(s.client, s.kind, s.other) for s in result.signs] == [("a", "copy", "d"), ("d", "copy", "a")]
    assert fedworth.pay(result, 100).amounts == fedworth.pay(result.values, 100).amounts


@pytest.mark.parametrize("loudness", [0, 0.2])
def test_a_late_copy_shows_who_copied(tmp_path, loudness):
    updates = [None]

    def copy(number, models, weights, before):
        updates.append({k: t - before[k] for k, t in models["a"].items()})
        last = updates[-2] or {k: 0 * t for k, t in before.items()}
        models["z"] = {k: t + last[k] + noise(loudness * last[k].std(), t) for k, t in before.items()}

    signs = audited(edited(federation(None), copy).record(tmp_path / "run"))
    assert found(signs) == [("z", "copy", True), ("z", "no-update", False)]
    assert signs[0].other == "a"


def test_odd_weights_are_shown_and_change_no_amount(trained, tmp_path):
    def inflate(number, models, weights, before):
        weights["a"] *= 5 if number == 3 else 1
        weights["b"] *= 20

    result = fedworth.value(edited(trained, inflate).record(tmp_path / "run"), trained.model, TEST)
    assert found(result.signs) == [("a", "weight-jump", False), ("b", "weight-outlier", False)]
    assert "120 in round 2, and 600 in round 3" in result.signs[0].evidence
    assert fedworth.pay(result, 100).amounts == fedworth.pay(result.values, 100).amounts


def test_weights_given_as_parts_do_not_jump_with_the_turnout(tmp_path):
    def as_parts(number, models, weights, before):
        total = sum(weights.values())
        weights.update({client: weight / total for client, weight in weights.items()})

    trained = federations.train(federations.perceptron(), present=lambda c, round_: round_ != 2 or c == "a")
    assert not audited(edited(trained, as_parts).record(tmp_path / "run"))


@pytest.mark.parametrize(("split", "clients"), [("iid", 5), ("dirichlet-0.5", 5), ("size-skew", 2)])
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
def test_honest_runs_and_their_solo_runs_are_never_stopped(tmp_path, split, clients, training):
    run = federate("digits", split, clients, training=training).record(tmp_path / "run")
    assert run.solos
    assert not [sign for sign in audited(run.path) if sign.can_stop_pay]


def test_an_honest_late_joiner_is_not_stopped(tmp_path):
    assert not audited(federation(None, present=lambda c, t: c != "z" or t == 5).record(tmp_path / "run"))


def test_newcomers_with_one_class_each_are_not_stopped(tmp_path):
    model = nn.Sequential(nn.Linear(FEATURES, 40), nn.ReLU(), nn.Linear(40, 12))
    inputs, labels = federations.blobs(2400, 0, classes=12)
    data = {label: (inputs[labels == label][:20], labels[labels == label][:20]) for label in range(12)}
    trained = federations.train(model, rounds=6, data=data, present=lambda client, t: client // 2 == t)
    assert not audited(trained.record(tmp_path / "run"))


def test_members_who_share_no_class_show_training_in_one_round(tmp_path):
    inputs, labels = federations.blobs(400, 0)
    data = {label: (inputs[labels == label], labels[labels == label]) for label in range(2)}
    trained = federations.train(federations.perceptron(), rounds=1, data=data)
    assert not audited(trained.record(tmp_path / "run"))


def test_a_member_beside_a_free_rider_has_nobody_to_match_and_is_not_stopped(tmp_path):
    trained = federations.train(federations.perceptron(), "az", cheats={"z": dict})
    solos = {"a": trained.rounds[-1][2], "z": trained.initial}
    assert found(audited(recorded(tmp_path, trained, solos))) == [("z", "no-update", True)]


# Solo runs


def alone(client, rounds=6, start=None, cheat=None):
    model, data = federations.perceptron(), {client: federations.skewed("abcz".index(client))}
    model.load_state_dict(start or model.state_dict())
    return federations.train(model, rounds=rounds, data=data, cheats=cheat and {client: cheat}).rounds[-1][2]


@pytest.fixture(scope="module")
def solos():
    return {client: alone(client) for client in "abcz"}


def recorded(tmp_path, trained, solos, late=(), hidden=(), **keywords):
    with fedworth.Recorder(tmp_path / "run", trained.initial, **keywords) as recorder:
        for client in solos.keys() - set(late):
            recorder.add_solo(client, solos[client], rounds=len(trained.rounds))
        for number, (models, weights, aggregate) in enumerate(trained.rounds, 1):
            recorder.add_round(None if number in hidden else models, weights, aggregate)
        for client in late:
            recorder.add_solo(client, solos[client], rounds=len(trained.rounds))
    return tmp_path / "run"


@pytest.mark.parametrize("hidden", [(), (2, 3), range(1, 7)])
def test_honest_solo_runs_have_no_sign_whatever_the_server_shows(tmp_path, solos, hidden):
    assert not audited(recorded(tmp_path, federation(None), solos, hidden=hidden, server="other"))


@pytest.mark.parametrize(("cheat", "kind"), [(ECHOES["plain"], "echo"), (NOISES["faint noise"], "unproven")])
@pytest.mark.parametrize("hidden", [(), (3,)])
def test_working_only_in_the_solo_run_stops_pay(tmp_path, solos, cheat, kind, hidden):
    trained = federation(sending(cheat))
    result = fedworth.value(recorded(tmp_path, trained, solos, hidden=hidden), trained.model, TEST)
    assert found(result.signs)[0] == ("z", kind, True)
    with pytest.raises(FedworthError, match=r"'z' would be paid .* without showing training"):
        fedworth.pay(result, 100)


def test_no_update_in_the_rounds_that_can_be_seen_does_not_prove_none_in_the_others(tmp_path, solos):
    (sign,) = audited(recorded(tmp_path, federation(dict), solos, hidden=[2]))
    assert (sign.kind, sign.unchanged) == ("unproven", False)


def test_a_solo_run_as_noisy_as_the_updates_is_noted(tmp_path, solos):
    loud = NOISES["loud noise"]
    path = recorded(tmp_path, federation(sending(loud)), solos | {"z": alone("z", cheat=sending(loud))})
    assert [(sign.client, sign.kind, sign.noisy_solo) for sign in audited(path)] == [("z", "unproven", True)]


def test_a_missing_and_a_late_solo_run(tmp_path, solos):
    def weightless(number, models, weights, before):
        models["y"], weights["y"] = before, 0

    trained = edited(federation(None), weightless)
    signs = audited(recorded(tmp_path, trained, {c: solos[c] for c in "abc"}, late="b"))
    assert found(signs) == [("b", "solo-late", True), ("z", "solo-missing", True)]
    assert "after round 6, and had joined in round 1" in signs[0].evidence
    assert "3 of the 4 clients" in signs[1].evidence


BORROWED = {
    "the final model": lambda models: models[-1],
    "an earlier model": lambda models: models[2],
    "scaled": lambda models: {key: 0.9 * t for key, t in models[-1].items()},
    "with noise": lambda models: {key: t + noise(0.01, t) for key, t in models[-1].items()},
    "fine-tuned": lambda models: alone("z", 1, start=models[-1]),
}


@pytest.mark.parametrize("way", BORROWED)
def test_a_solo_run_made_from_a_global_model(tmp_path, solos, way):
    trained = federation(None)
    borrowed = BORROWED[way]([aggregate for *_, aggregate in trained.rounds])
    assert found(audited(recorded(tmp_path, trained, solos | {"z": borrowed}))) == [("z", "solo-copy", True)]


def test_a_copied_solo_run_shows_without_the_members_updates(tmp_path, solos):
    trained = federation(None)
    path = recorded(tmp_path, trained, solos | {"z": trained.rounds[-1][2]}, hidden=range(1, 7))
    assert found(audited(path)) == [("z", "solo-copy", True)]


@pytest.mark.parametrize("weight", [3e3, 3e4, 1e9])
def test_a_member_that_dominates_the_federation_has_not_borrowed_from_it(tmp_path, solos, weight):
    state, rounds, trained = federations.snapshot(federations.perceptron()), [], federation(None)
    for _ in range(6):
        models = {client: alone(client, 1, start=state) for client in "abcz"}
        weights = dict.fromkeys("abc", 100) | {"z": weight}
        rounds.append((models, weights, state := federations.mean(models, weights)))
    path = recorded(tmp_path, federations.Trained(trained.model, trained.initial, rounds), solos)
    assert found(audited(path)) == [("z", "weight-outlier", False)]


@pytest.mark.parametrize("noise", [0, 0.1, 10])
def test_the_rising_fit_is_scipys_isotonic_regression_unless_that_is_too_far_off(noise):
    values = np.tile(np.linspace(0, 1, 100), 3) + noise * np.random.default_rng(0).normal(size=300)
    groups = np.repeat(np.arange(3), 100)
    expected = np.concatenate([isotonic_regression(part).x for part in np.split(values, 3)])
    distance = np.square(values - expected).sum()
    assert rising_fit(values, groups, 1.001 * distance + 1e-12) == pytest.approx(expected)
    assert rising_fit(values, groups, 0.999 * distance) is None
