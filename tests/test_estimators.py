from unittest.mock import Mock

import numpy as np
import pytest

import fedworth
from fedworth import FedworthError
from fedworth.estimators import ESTIMATORS, AdjustedTmc, Game, Tmc, disk_cache
from fedworth.estimators.game import FunctionGame
from fedworth.estimators.recompute import recompute

SAMPLING = ["surrogate", "tmc", "adjusted-tmc", "group-testing"]


def pooled_quality(n, seed=0):
    """Like a federation: the score falls with the distance of the members' mean from a target."""
    points = np.random.default_rng(seed).normal(size=(n, 6)) * np.linspace(0.3, 1.2, n)[:, None]

    def utility(coalitions):
        means = coalitions @ points / coalitions.sum(1, keepdims=True).clip(1)
        return coalitions.any(1) / (1 + np.square(means).mean(1))

    return utility


def array(result):
    return np.array(list(result.values.values()))


@pytest.fixture(scope="module")
def truth():
    return array(fedworth.shapley(pooled_quality(11), 11, "exact"))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_no_coalition_is_scored_twice_or_beyond_the_budget(estimator):
    seen, budget = [], 512 if estimator in ("exact", "sampled-rows") else 200

    def utility(coalitions):
        seen.extend(row.tobytes() for row in coalitions)
        return pooled_quality(9)(coalitions)

    result = fedworth.shapley(utility, 9, estimator, budget, seed=3)
    assert len(seen) == len(set(seen)) == result.evaluations <= budget
    assert result == fedworth.shapley(pooled_quality(9), 9, estimator, budget, seed=3)
    assert array(recompute(result)) == pytest.approx(array(result), abs=1e-10)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("n", [1, 2, 3, 7])
def test_the_least_budget_works_and_one_less_is_refused_with_it(estimator, n):
    least = ESTIMATORS[estimator].least_budget(n)
    result = fedworth.shapley(pooled_quality(n), n, estimator, least)
    assert np.isfinite(list(result.intervals.values())).all()
    with pytest.raises(FedworthError, match=f"budget of {least} "):
        fedworth.shapley(pooled_quality(n), n, estimator, least - 1)


@pytest.mark.parametrize(
    "estimator", ["surrogate", Tmc(tolerance=0), AdjustedTmc(tolerance=0), "group-testing"]
)
def test_sampling_intervals_cover_the_exact_values(truth, estimator):
    covered = []
    for seed in range(40):
        result = fedworth.shapley(
            pooled_quality(11), 11, estimator, 200 if estimator == "surrogate" else 700, seed
        )
        assert array(result).sum() == pytest.approx(truth.sum())
        covered += [
            low <= value <= high for value, (low, high) in zip(truth, result.intervals.values(), strict=True)
        ]
    assert 0.9 <= np.mean(covered) <= 0.99


def test_the_surrogate_beats_permutations_at_the_same_budget(truth):
    def error(estimator):
        results = [fedworth.shapley(pooled_quality(11), 11, estimator, 300, seed) for seed in range(5)]
        return np.mean([np.abs(array(result) - truth) for result in results])

    assert error("surrogate") < error(AdjustedTmc(tolerance=0)) / 2


def test_the_surrogate_finds_an_additive_game_of_many_clients():
    worth = np.random.default_rng(0).random(60)
    result = fedworth.shapley(lambda coalitions: coalitions @ worth, 60, budget=600)
    assert (result.estimator, result.evaluations) == ("surrogate", 600)
    assert array(result) == pytest.approx(worth, abs=0.02)


def test_the_default_works_until_under_one_percent_of_a_pot_moves():
    exact = fedworth.pay(fedworth.shapley(pooled_quality(15), 15, "exact"), 100).amounts
    result = fedworth.shapley(pooled_quality(15), 15)
    paid = fedworth.pay(result, 100).amounts
    assert (result.estimator, result.converged) == ("surrogate", True)
    assert result.evaluations < 2000
    assert sum(abs(paid[client] - exact[client]) for client in paid) / 2 < 1
    assert result.pot_noise <= 0.01
    assert array(recompute(result)) == pytest.approx(array(result), abs=1e-10)


def test_stopping_short_is_said():
    result = fedworth.shapley(pooled_quality(15), 15, budget=100, precision=0.0001)
    assert not result.converged
    assert "Stopped short at 100 coalitions" in result.notes[0]


def test_auto_is_exact_when_the_budget_or_the_size_allows():
    def chosen(n, budget=None):
        return fedworth.shapley(pooled_quality(n), n, budget=budget).estimator

    assert [chosen(12), chosen(13), chosen(13, 2**13), chosen(8, 100)] == ["exact", "surrogate"] * 2


def test_leave_one_out():
    assert fedworth.shapley(lambda s: s[:, 0] & s[:, 1:].any(1), 3, "leave-one-out").values == {
        0: 1,
        1: 0,
        2: 0,
    }


def test_truncation_skips_what_cannot_matter_and_each_client_leads_in_turn():
    result = fedworth.shapley(lambda s: s.any(1), 10, "adjusted-tmc")
    assert result.evaluations == 12
    assert array(result) == pytest.approx(0.1)
    assert result.permutations == 100


def test_permutations_advance_together():
    sizes = []
    fedworth.shapley(lambda s: sizes.append(len(s)) or s.sum(1), 20, "tmc")
    assert np.median(sizes) > 90


@pytest.mark.parametrize("budget", [None, 900])
def test_scoring_ahead_takes_fewer_batches_and_changes_no_result(budget):
    def solved(bulk):
        game = FunctionGame(
            utility := Mock(wraps=lambda members: 1 - 0.4 ** (members * np.linspace(0.5, 1, 14)).sum(axis=1)),
            14,
        )
        game.bulk = bulk
        return fedworth.shapley(game, estimator="tmc", budget=budget), utility.call_count

    (plain, many), (ahead, few) = solved(1), solved(500)
    assert ahead.to_json() == plain.to_json()
    assert few < many / 2


def test_a_broken_coalition_that_is_scored_ahead_but_never_reached_fails_nothing():
    game = FunctionGame(lambda members: np.where(members.sum(1) == 7, np.nan, members.sum(1) >= 2), 12)
    game.bulk = 1000
    assert sum(fedworth.shapley(game, estimator="tmc").values.values()) == pytest.approx(1)
    with pytest.raises(FedworthError, match="has no finite utility"):
        fedworth.shapley(game, estimator=Tmc(tolerance=0))


def test_the_papers_rule_can_stop_at_the_second_permutation_and_ours_cannot():
    def counts(estimator):
        return [
            fedworth.shapley(lambda s: s.any(1), 3, estimator, seed=seed).permutations for seed in range(20)
        ]

    assert min(counts(Tmc.as_printed())) == 2
    assert min(counts("tmc")) >= 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 5001}, "the limit is 5,000"),
        ({"precision": 5}, "such as 0.01"),
        ({"precision": 0.1, "estimator": "tmc"}, "does not work to a precision"),
        ({"seed": -1}, "The seed must be"),
    ],
)
def test_impossible_settings(arguments, message):
    with pytest.raises(FedworthError, match=message):
        fedworth.shapley(**{"utility": pooled_quality(5), "n": 5} | arguments)


class Interruptible(Game):
    clients, batch = tuple(range(8)), 20

    def __init__(self, name, stop_after=None):
        self.name, self.stop_after, self.scored = name, stop_after, 0

    def identity(self):
        return self.name

    def scores(self, coalitions):
        if self.stop_after and self.scored >= self.stop_after:
            raise KeyboardInterrupt
        self.scored += len(coalitions)
        return pooled_quality(8)(coalitions)[:, None]


def test_an_interrupted_valuation_resumes_but_only_for_the_same_game(monkeypatch):
    monkeypatch.setattr(disk_cache, "PATIENCE", 0)
    with pytest.raises(KeyboardInterrupt):
        fedworth.shapley(Interruptible("this", stop_after=100))
    other, same, again = Interruptible("that"), Interruptible("this"), Interruptible("this")
    assert fedworth.shapley(other) == fedworth.shapley(same) == fedworth.shapley(again)
    assert (other.scored, same.scored, again.scored) == (256, 156, 256)
