"""Each game against its definition, written out on whole models."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fedworth
from fedworth.games import FirstReplay, Replay, replay
from fedworth.run.servers import as_rule
from fedworth.scoring.metrics import find_metric
from fedworth.simulation import Federation, Retrain, Training
from fedworth.updates import span
from tests import federations
from tests.federations import FEATURES, TEST, shapley_by_permutations


def flat(state):
    return torch.cat([tensor.flatten() for tensor in state.values()]).double()


def unflat(vector, like):
    parts = vector.float().split([tensor.numel() for tensor in like.values()])
    return {key: part.view(like[key].shape) for key, part in zip(like, parts, strict=True)}


def history(trained):
    starts = [flat(state) for state in [trained.initial, *(aggregate for *_, aggregate in trained.rounds)]]
    updates = [
        {c: flat(m) - start for c, m in models.items()}
        for (models, *_), start in zip(trained.rounds, starts, strict=False)
    ]
    return starts, updates, [weights for _, weights, _ in trained.rounds]


def mean_step(updates, weights, members):
    present = members & updates.keys()
    return sum(weights[c] * updates[c] for c in present) / sum(weights[c] for c in present) if present else 0


class Server:
    def __init__(self, rule):
        self.rule, self.state, self.count = as_rule(rule), None, 0

    def step(self, mean):
        if not torch.is_tensor(mean):
            return 0
        step, self.state = self.rule.step(mean, self.state, self.count)
        self.count += 1
        return step


def plain_or(trained, members, rule="fedavg"):
    starts, updates, weights = history(trained)
    server = Server(rule)
    model = starts[0] + sum(
        server.step(mean_step(*round_, members)) for round_ in zip(updates, weights, strict=True)
    )
    return trained.accuracy(unflat(model, trained.initial))


def plain_mr(trained, members, rule="fedavg", least_change=-1):
    starts, updates, weights = history(trained)
    server, scores = Server(rule), [trained.accuracy(unflat(start, trained.initial)) for start in starts]
    total = scores[0]
    for t, round_ in enumerate(zip(updates, weights, strict=True)):
        if abs(scores[t + 1] - scores[t]) > least_change:
            model = starts[t] + copy.copy(server).step(mean_step(*round_, members))
            total += trained.accuracy(unflat(model, trained.initial)) - scores[t]
        server.step(mean_step(*round_, set("abcd")))
    return total


def plain_replay(trained, members, rule="fedavg"):
    starts, updates, weights = history(trained)
    responses = []
    for client in "abcd":
        rounds = [t for t in range(len(updates)) if client in updates[t]]
        for s, t in zip(rounds, rounds[max(1, len(rounds) // 4) :], strict=False):
            responses.append(
                (updates[t][client] - updates[s][client]).norm() / (starts[t] - starts[s]).norm()
            )
    response = torch.stack(responses).median()
    kappa = (6 * response).clamp(0.3, 0.75)
    mu = (4 * response**2).clamp(min=0.1) if rule == "fedavg" else 0.1
    is_head = flat({key: torch.full_like(t, key[0] == "2") for key, t in trained.initial.items()}).bool()
    hidden_pull, output_pull = (0.8, 4 / 3) if rule == "fedavg" else (1, 1)
    x, stiff, server = starts[0], starts[0], Server(rule)
    for t in range(len(updates)):
        predicted, stiffer = {}, {}
        for client in members & updates[t].keys():
            if torch.allclose(x, starts[t], rtol=0, atol=1e-6):
                predicted[client] = stiffer[client] = updates[t][client]
                continue
            anchors = [s for s in range(len(updates)) if client in updates[s]]
            offsets = torch.stack([starts[s] - x for s in anchors])
            own = torch.stack([updates[s][client] for s in anchors])
            products = offsets @ offsets.T
            system = products + torch.diag(mu * products.diag() + 1e-10 * products.diag().mean())
            a = torch.linalg.solve(system, torch.ones(len(anchors)).double())
            a /= a.sum()
            pull = min(hidden_pull * kappa, 3 * own.norm(dim=1).max() / (a @ offsets).norm())
            predicted[client] = a @ own + pull * (a @ offsets)
            stiffer[client] = a @ own + pull * output_pull / hidden_pull * (a @ offsets + x - stiff)
        x = x + server.step(mean_step(predicted, weights[t], members))
        stiff = stiff + mean_step(stiffer, weights[t], members) if rule == "fedavg" else x
    return trained.accuracy(within_reach(trained, members, unflat(x.where(~is_head, stiff), trained.initial)))


def within_reach(trained, members, model):
    def largest(update):
        parts = unflat(update, trained.initial)
        rows = torch.cat([parts["2.weight"], parts["2.bias"][:, None]], dim=1)
        return torch.stack([-rows.amin(1), rows.amax(1)]).clamp_min(0)

    starts, updates, weights = history(trained)
    rounds = [t for t in range(len(updates)) if members & updates[t].keys()]
    gain = sum((after - before).norm() for before, after in itertools.pairwise(starts)) / sum(
        mean_step(sent, weighted, sent.keys()).norm()
        for sent, weighted in zip(updates, weights, strict=True)
        if sent
    )

    def total(measure, rounds):
        sent = [{c: measure(update) for c, update in updates[t].items()} for t in rounds]
        return gain * sum(mean_step(each, weights[t], members) for t, each in zip(rounds, sent, strict=True))

    if members >= set("abcd"):
        return model
    down, up = torch.zeros(2, federations.CLASSES) + 8 * total(largest, rounds)
    centre = unflat(starts[0] + total(torch.clone, rounds[:2]), trained.initial)
    weight, bias = centre["2.weight"], centre["2.bias"]
    return model | {
        "2.weight": model["2.weight"].clamp(weight - down[:, None], weight + up[:, None]),
        "2.bias": model["2.bias"].clamp(bias - down, bias + up),
    }


PLAIN = {"or": plain_or, "replay": plain_replay, "mr": plain_mr}
TURNOUTS = {
    "everyone": None,
    "some": lambda client, round_: (ord(client) + round_) % 3 != 0,
    "late joiner and an empty round": lambda client, round_: round_ != 1 and (client != "d" or round_ > 2),
}


@pytest.mark.parametrize(("game", "turnout"), list(itertools.product(PLAIN, TURNOUTS)))
def test_a_game_is_its_definition(tmp_path, game, turnout):
    trained = federations.train(federations.perceptron(), rounds=5, present=TURNOUTS[turnout])
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST, game=game)
    expected = shapley_by_permutations(lambda members: PLAIN[game](trained, members), "abcd")
    assert result.values == pytest.approx(expected, abs=1e-9)
    gain = trained.accuracy(trained.rounds[-1][2]) - trained.accuracy(trained.initial)
    assert sum(result.values.values()) == pytest.approx(gain)
    assert result.evaluations == 16


def two_classes_each():
    inputs, labels = federations.blobs(800, seed=0)
    held = {c: (labels == place) | (labels == (place + 1) % 4) for place, c in enumerate("abcd")}
    return {c: (inputs[rows][:100], labels[rows][:100]) for c, rows in held.items()}


def test_replay_is_its_definition_where_the_bounds_bite(tmp_path):
    trained = federations.train(federations.perceptron(), rounds=8, data=two_classes_each())
    run = trained.record(tmp_path / "run")
    result = fedworth.value(run, trained.model, TEST)
    expected = shapley_by_permutations(lambda members: plain_replay(trained, members), "abcd")
    assert result.values == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_member_with_one_class_is_not_credited_with_what_the_others_taught(tmp_path, outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, outputs))
    (inputs, labels), test = federations.blobs(900, 0, classes=2), federations.blobs(1000, 1, classes=2)
    data = {"both": (inputs[:500], labels[:500])} | {
        f"only {label}": (inputs[500:][labels[500:] == label], labels[500:][labels[500:] == label])
        for label in (0, 1)
    }

    def loss(logits, labels):
        return nn.functional.cross_entropy(nn.functional.pad(logits, (2 - outputs, 0)), labels)

    federation = Federation(model, data, test, Training(rounds=15, epochs=1, rate=0.1), loss=loss)
    run, alone = federation.record(tmp_path / "run"), np.eye(3, dtype=bool)
    bounded, unbounded = (
        game(run, model, test, find_metric("accuracy"), 0, "cpu")(alone) for game in (Replay, FirstReplay)
    )
    truth = Retrain(federation)(alone)
    assert (unbounded - truth)[1:].min() > 0.2
    assert bounded == pytest.approx(truth, abs=0.1)


def test_gtg_leaves_out_the_rounds_that_changed_little(tmp_path):
    trained = federations.train(federations.perceptron(), rounds=12)
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST, game="gtg")
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: plain_mr(trained, s, least_change=0.01), "abcd")
    )
    assert 0 < len(result.by_round["a"]) < 12


def simulated(tmp_path, **settings):
    model, clients = (
        federations.perceptron(),
        {c: federations.skewed(place) for place, c in enumerate("abcd")},
    )
    federation = Federation(
        model, clients, TEST, Training(**{"rounds": 5, "epochs": 1, "batch": 20, "rate": 0.1} | settings)
    )
    run, rounds = federation.record(tmp_path / "run"), []
    for round_, group in itertools.groupby(run.steps(list(federation.initial)), lambda step: step.round):
        steps = list(group)
        models = {c: {step.key: step.sent[slot] for step in steps} for slot, c in enumerate(round_.weights)}
        rounds.append((models, round_.weights, {step.key: step.after for step in steps}))
    return federation, run, federations.Trained(model, federation.initial, rounds)


@pytest.mark.parametrize("game", PLAIN)
@pytest.mark.parametrize(
    "rule", ["fedavgm,momentum=0.6", "fedadam,rate=0.02", "fedyogi", "fedadagrad,rate=0.03"]
)
def test_each_coalition_has_a_server_of_its_own(tmp_path, game, rule):
    federation, run, trained = simulated(tmp_path, server=rule, turnout=0.7)
    result = fedworth.value(run, trained.model, game=game)
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: PLAIN[game](trained, s, rule), "abcd"), abs=3e-4
    )
    assert result.everyone == pytest.approx(fedworth.shapley(Retrain(federation)).everyone)


def test_small_steps_get_a_weaker_pull_and_a_long_run_changes_little_when_shortened(tmp_path, monkeypatch):
    _, run, trained = simulated(tmp_path, rounds=30, rate=0.005)
    result = fedworth.value(run, trained.model)
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: plain_replay(trained, s), "abcd"), abs=3e-4
    )
    assert Replay(run, trained.model, TEST, find_metric("accuracy"), 0, "cpu")._predictor.pull == 0.8 * 0.3
    monkeypatch.setattr(replay, "_ALONG_PATH", 12)
    monkeypatch.setattr(replay, "_ACROSS_PATH", 100)
    monkeypatch.setattr(replay, "_HELD_WEIGHTS", 3000)
    assert fedworth.value(run, trained.model).values == pytest.approx(result.values, abs=3e-3)


@pytest.mark.parametrize("game", PLAIN)
def test_twins_are_worth_the_same_and_no_weight_is_worth_nothing(trained, tmp_path, game):
    rounds = [
        (
            models | {"twin": models["a"], "null": models["b"]},
            weights | {"a": 60, "twin": 60, "null": 0},
            aggregate,
        )
        for models, weights, aggregate in trained.rounds
    ]
    run = federations.Trained(trained.model, trained.initial, rounds).record(tmp_path / "run")
    values = fedworth.value(run, trained.model, TEST, game=game).values
    assert values["twin"] == pytest.approx(values["a"], abs=1e-12)
    assert values["null"] == 0


@pytest.mark.parametrize("game", PLAIN)
@pytest.mark.parametrize("limits", [{"IN_MEMORY_BYTES": 0, "BLOCK_NUMBERS": 1}, {"EXACT_ROWS": 0}])
def test_streaming_and_sketching_change_nothing(tmp_path, monkeypatch, game, limits):
    trained = federations.train(federations.perceptron(hidden=300 if "IN_MEMORY_BYTES" in limits else 16))
    run = trained.record(tmp_path / "run")
    expected = fedworth.value(run, trained.model, TEST, game=game).values
    for name, limit in limits.items():
        monkeypatch.setattr(span, name, limit)
    assert fedworth.value(run, trained.model, TEST, game=game).values == pytest.approx(expected, abs=1e-9)


def _fixed_noise(state):
    generator = torch.Generator().manual_seed(0)
    return {key: t + 0.02 * torch.randn(t.shape, generator=generator) for key, t in state.items()}


CHEATS = {
    "no update": dict,
    "a model of zeros": lambda state: {key: 0 * t for key, t in state.items()},
    "a random model": lambda state: {key: 0.05 * torch.randn_like(t) for key, t in state.items()},
    "faint noise": lambda state: {key: t + 0.005 * torch.randn_like(t) for key, t in state.items()},
    "loud noise": lambda state: {key: t + 0.1 * torch.randn_like(t) for key, t in state.items()},
    "uniform noise": lambda state: {key: t + 0.02 * torch.rand_like(t) for key, t in state.items()},
    "the same noise": _fixed_noise,
}


@pytest.mark.parametrize("only_last", [False, True])
@pytest.mark.parametrize("cheat", CHEATS)
def test_zeros_and_noise_earn_nothing(tmp_path, cheat, only_last):
    trained = federations.train(
        federations.perceptron(),
        "abcz",
        rounds=5,
        present=lambda client, round_: client != "z" or not only_last or round_ == 4,
        cheats={"z": CHEATS[cheat]},
    )
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST)
    assert result.values["z"] <= 0
    assert fedworth.pay(result, 100).amounts["z"] == 0
    assert result.everyone == pytest.approx(trained.accuracy(trained.rounds[-1][2]))
    # One update of so small a model may be too little to tell by.
    assert [note.split()[0] for note in result.notes] in ([["'z'"], []] if only_last else [["'z'"]])


def test_the_bounds_lift_no_echo_towards_the_steps_that_it_sent_back(tmp_path):
    seen = []

    def echo(state):
        seen.append(state)
        return {key: 2 * t - seen[-2:][0][key] + 1e-3 * torch.randn_like(t) for key, t in state.items()}

    trained = federations.train(federations.perceptron(64), "abcz", rounds=6, cheats={"z": echo})
    run, alone = fedworth.Run(trained.record(tmp_path / "run")), np.eye(4, dtype=bool)[3:]
    game = Replay(run, trained.model, TEST, find_metric("log-loss"), 0, "cpu")
    unbounded = copy.copy(game)
    unbounded._bounds = None
    assert not game.evidence.trained[3]
    assert not game.evidence.untrained[3]
    assert game(alone) == pytest.approx(unbounded(alone))


def test_a_newcomer_who_resembles_nobody_is_not_taken_for_noise(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 40), nn.ReLU(), nn.Linear(40, 12))
    inputs, labels = federations.blobs(2400, 0, classes=12)
    data = {label: (inputs[labels == label][:20], labels[labels == label][:20]) for label in range(12)}
    trained = federations.train(
        model, rounds=6, data=data, present=lambda client, round_: client // 2 == round_
    )
    game = Replay(
        fedworth.Run(trained.record(tmp_path / "run")),
        model,
        (inputs, labels),
        find_metric("accuracy"),
        0,
        "cpu",
    )
    assert not game.evidence.trained.all()
    assert not game.evidence.untrained.any()


@pytest.mark.parametrize("rounds", [1, 4])
def test_a_lone_honest_client_is_not_taken_for_noise(tmp_path, rounds):
    trained = federations.train(federations.perceptron(), "az", rounds, cheats={"z": dict})
    result = fedworth.value(trained.record(tmp_path / "run"), trained.model, TEST)
    assert fedworth.pay(result, 100).amounts == {"a": 100, "z": 0}


def test_intervals_cover_the_value_on_a_far_larger_test_set(trained, run):
    opened = fedworth.Run(run)
    truth = fedworth.value(opened, trained.model, federations.blobs(100_000, seed=500)).values
    covered = []
    for seed in range(100):
        intervals = fedworth.value(opened, trained.model, federations.blobs(300, seed=2000 + seed)).intervals
        covered += [low <= truth[client] <= high for client, (low, high) in intervals.items()]
    assert 0.92 <= np.mean(covered) <= 0.98
