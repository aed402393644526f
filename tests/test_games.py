"""Each game against its definition, written out on whole models."""

import itertools

import numpy as np
import pytest
import torch

import fedworth
from fedworth.mixtures import span
from tests import federations
from tests.federations import TEST, shapley_by_permutations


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


def plain_or(trained, members):
    starts, updates, weights = history(trained)
    model = starts[0] + sum(mean_step(*round_, members) for round_ in zip(updates, weights, strict=True))
    return trained.accuracy(unflat(model, trained.initial))


def plain_replay(trained, members):
    starts, updates, weights = history(trained)
    x = starts[0]
    for t in range(len(updates)):
        predicted = {}
        for client in members & updates[t].keys():
            if torch.allclose(x, starts[t], rtol=0, atol=1e-6):
                predicted[client] = updates[t][client]
                continue
            anchors = [s for s in range(len(updates)) if client in updates[s]]
            offsets = torch.stack([starts[s] - x for s in anchors])
            own = torch.stack([updates[s][client] for s in anchors])
            products = offsets @ offsets.T
            system = products + torch.diag(0.1 * products.diag() + 1e-10 * products.diag().mean())
            a = torch.linalg.solve(system, torch.ones(len(anchors)).double())
            a /= a.sum()
            pull = 0.75 * (a @ offsets)
            predicted[client] = a @ own + pull * min(1, 3 * own.norm(dim=1).max() / pull.norm())
        x = x + mean_step(predicted, weights[t], members)
    return trained.accuracy(unflat(x, trained.initial))


PLAIN = {"or": plain_or, "replay": plain_replay}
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
@pytest.mark.parametrize("limits", [{"HELD_BYTES": 0, "BLOCK_NUMBERS": 1}, {"EXACT_ROWS": 0}])
def test_streaming_and_sketching_change_nothing(tmp_path, monkeypatch, game, limits):
    trained = federations.train(federations.perceptron(hidden=300 if "HELD_BYTES" in limits else 16))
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
