"""Each game against its definition, written out on whole models."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fedworth
from fedworth.games.replay import game as replay
from fedworth.games.replay.response import pull_alone_for
from fedworth.run.servers import as_rule
from fedworth.simulation import Federation, Retrain, Training
from fedworth.updates import matrix, stored
from tests import federations
from tests.federations import FEATURES, TEST, shapley_by_permutations

# The plain definitions count from the initial model.
value = partial(fedworth.value, baseline="initial")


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
    result = value(trained.record(tmp_path / "run"), trained.model, TEST, game=game)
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
    result = value(run, trained.model, TEST)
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
    run, alone = federation.record(tmp_path / "run", solo=False), np.eye(3, dtype=bool)
    bounded, unbounded = (federations.game(run, model, test, output_layer=keys)(alone) for keys in (None, []))
    truth = Retrain(federation)(alone)
    assert (unbounded - truth)[1:].min() > 0.2
    assert bounded == pytest.approx(truth, abs=0.1)


def test_gtg_leaves_out_the_rounds_that_changed_little(tmp_path):
    trained = federations.train(federations.perceptron(), rounds=12)
    result = value(trained.record(tmp_path / "run"), trained.model, TEST, game="gtg")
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
    run, rounds = federation.record(tmp_path / "run", solo=False), []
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
    result = value(run, trained.model, game=game)
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: PLAIN[game](trained, s, rule), "abcd"), abs=3e-4
    )
    assert result.everyone == pytest.approx(fedworth.shapley(Retrain(federation)).everyone)


def test_where_updates_change_quickly_a_lone_client_is_pulled_less():
    own = torch.tensor([0.5, 1.0, 2.0])
    assert pull_alone_for(0.5, own) is None
    assert pull_alone_for(0.501, own).tolist() == pytest.approx([1, 1, 1], abs=0.01)
    assert pull_alone_for(1.0, own).tolist() == [0.25, 0.5, 0.5]


def test_small_steps_get_a_weaker_pull_and_a_long_run_changes_little_when_shortened(tmp_path, monkeypatch):
    _, run, trained = simulated(tmp_path, rounds=30, rate=0.005)
    result = value(run, trained.model)
    assert result.values == pytest.approx(
        shapley_by_permutations(lambda s: plain_replay(trained, s), "abcd"), abs=3e-4
    )
    assert federations.game(run, trained.model)._predictor.pull == 0.8 * 0.3
    monkeypatch.setattr(replay, "_ALONG_PATH", 12)
    monkeypatch.setattr(replay, "_ACROSS_PATH", 100)
    monkeypatch.setattr(replay, "_HELD_WEIGHTS", 3000)
    assert value(run, trained.model).values == pytest.approx(result.values, abs=3e-3)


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
    values = value(run, trained.model, TEST, game=game).values
    assert values["twin"] == pytest.approx(values["a"], abs=1e-12)
    assert values["null"] == 0


@pytest.mark.parametrize("game", PLAIN)
def test_streaming_changes_nothing(tmp_path, monkeypatch, game):
    trained = federations.train(federations.perceptron(hidden=300))
    run = trained.record(tmp_path / "run")
    expected = value(run, trained.model, TEST, game=game).values
    monkeypatch.setattr(matrix, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(stored, "BLOCK_NUMBERS", 1)
    assert federations.game(run, trained.model).reads_files
    assert value(run, trained.model, TEST, game=game).values == pytest.approx(expected, abs=1e-9)


def test_a_sketch_that_loses_something_barely_moves_the_values(tmp_path, monkeypatch):
    trained = federations.train(federations.perceptron(hidden=600))
    run = trained.record(tmp_path / "run")
    exact = value(run, trained.model, TEST, metric="log-loss")
    monkeypatch.setattr(matrix, "EXACT_ROWS", 0)
    history = federations.game(run, trained.model).history
    assert history.matrix.parameters > 3 * history.coordinates.shape[1]
    sketched = value(run, trained.model, TEST, metric="log-loss")
    assert sketched.shares != pytest.approx(exact.shares, abs=1e-6)
    assert sketched.shares == pytest.approx(exact.shares, abs=3e-3)


def test_the_test_sets_margins_cover_the_value_on_a_far_larger_test_set(trained, run):
    opened = fedworth.Run(run)
    truth = value(opened, trained.model, federations.blobs(100_000, seed=500)).values
    covered = []
    for seed in range(100):
        members = value(opened, trained.model, federations.blobs(300, seed=2000 + seed)).members
        covered += [abs(member.value - truth[member.client]) <= member.test_set for member in members]
    assert 0.92 <= np.mean(covered) <= 0.98
