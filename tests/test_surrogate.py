from pathlib import Path

import numpy as np
import pytest

import fedworth
from fedworth.estimators import Game, herding
from fedworth.estimators.base import Random
from fedworth.estimators.herding import HerdedDesign
from fedworth.estimators.surrogate import Surrogate
from tests.test_estimators import array, pooled_quality

EARLIER = Surrogate(selective=False)


def noisy(n, spread, seed=0):
    """`pooled_quality`, and an error of each coalition's own."""
    noise, smooth = np.random.default_rng(seed).normal(0, spread, 2**n), pooled_quality(n, seed)
    return lambda coalitions: smooth(coalitions) + noise[coalitions @ (1 << np.arange(n))]


def errors_and_margins(estimator, spread):
    """Of ten clients' values, in 25 games."""
    errors, margins = [], []
    for seed in range(25):
        utility = noisy(10, spread, seed)
        result = fedworth.shapley(utility, 10, estimator, 200, seed)
        errors.append(array(result) - array(fedworth.shapley(utility, 10, "exact")))
        margins.append([member.sampling for member in result.members])
    return np.abs(errors), np.array(margins)


def test_a_result_that_was_drawn_the_earlier_way_verifies_and_can_be_drawn_again():
    saved = fedworth.Result.load(Path(__file__).parent / "stored/surrogate-1/result.json")
    assert saved.settings == {}
    assert fedworth.verify(saved).coalitions == saved.evaluations
    again = fedworth.shapley(pooled_quality(11), 11, EARLIER, precision=saved.precision)
    assert list(again.utilities) == list(saved.utilities)
    assert again.pot_noise == pytest.approx(saved.pot_noise)


def test_the_way_of_drawing_is_recorded_and_cannot_be_changed_afterwards():
    result = fedworth.shapley(pooled_quality(11), 11, budget=150)
    assert result.settings == {"selective": True}
    assert fedworth.verify(result).coalitions == 150
    with pytest.raises(fedworth.FedworthError, match="altered"):
        fedworth.verify(result.model_copy(update={"settings": {}}))


@pytest.mark.parametrize(("spread", "most"), [(0, 0.8), (0.1, 1)])
def test_chosen_coalitions_give_smaller_errors_and_intervals_that_hold_under_noise(spread, most):
    errors, margins = errors_and_margins(Surrogate(), spread)
    assert errors.mean() < most * errors_and_margins(EARLIER, spread)[0].mean()
    assert np.mean(errors <= margins) >= 0.92


def test_the_default_precision_takes_fewer_coalitions():
    def spent(estimator):
        return sum(fedworth.shapley(pooled_quality(13), 13, estimator, seed=s).evaluations for s in range(3))

    assert spent(Surrogate()) < 0.8 * spent(EARLIER)


@pytest.mark.parametrize(("n", "budgets"), [(5, [13, 20, 31]), (9, [25, 26, 300, 511]), (32, [94, 700])])
def test_a_herd_grows_to_its_budget_and_keeps_what_it_has(n, budgets, monkeypatch):
    monkeypatch.setattr(herding, "MOST_OF_A_SIZE", 400)  # where it stops choosing
    design, before = HerdedDesign(n, Random(0)), set()
    for budget in budgets:
        groups = design.grow(budget)
        drawn = {coalition.tobytes() for group in groups for coalition in group}
        assert [set(group.sum(axis=1)) for group in groups] == [{size} for size in range(1, n)]
        assert len(drawn) == budget - 2
        assert before <= drawn
        before = drawn


def test_the_last_digits_of_the_utilities_do_not_change_the_sample():
    def drawn(spread):
        return list(fedworth.shapley(noisy(13, spread), 13).utilities)

    assert drawn(0) == drawn(1e-7)


class InParts(Game):
    classes = (0, 1)

    def __init__(self, n):
        self.clients = tuple(range(n))

    def scores(self, coalitions):
        parts = [pooled_quality(len(self.clients), seed)(coalitions) for seed in self.classes]
        return np.column_stack([sum(parts), *parts])


def test_the_values_by_class_add_up_and_are_those_of_each_class_alone():
    result = fedworth.shapley(InParts(12), budget=200)
    by_class = np.array([list(member.by_class.values()) for member in result.members])
    assert by_class.sum(axis=1) == pytest.approx(array(result))
    assert by_class[:, 1] == pytest.approx(array(fedworth.shapley(pooled_quality(12, 1), 12, budget=200)))
