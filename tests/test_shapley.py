import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedworth
from fedworth import FedworthError
from tests.federations import shapley_by_permutations

tables = (
    st.integers(1, 5)
    .flatmap(lambda n: st.lists(st.floats(-10, 10), min_size=2**n, max_size=2**n))
    .map(np.array)
)


def from_table(table):
    return lambda coalitions: table[coalitions @ (1 << np.arange(coalitions.shape[1]))]


def values(utility, n):
    return np.array(list(fedworth.shapley(utility, n, "exact").values.values()))


def players(table):
    return len(table).bit_length() - 1


def test_the_glove_game():
    result = fedworth.shapley(lambda s: s[:, 0] & s[:, 1:].any(1), 3)
    assert result.values == pytest.approx({0: 2 / 3, 1: 1 / 6, 2: 1 / 6})
    assert result.intervals[0] == (result.values[0], result.values[0])
    assert (result.estimator, result.evaluations) == ("exact", 8)


def test_the_security_council():
    found = values(lambda s: s[:, :5].all(1) & (s.sum(1) >= 9), 15)
    assert found == pytest.approx([421 / 2145] * 5 + [4 / 2145] * 10)


@given(tables)
def test_values_are_mean_marginal_contributions_and_sum_to_the_gain(table):
    n = players(table)
    expected = shapley_by_permutations(lambda members: table[sum(1 << i for i in members)], range(n))
    found = values(from_table(table), n)
    assert found == pytest.approx(list(expected.values()), abs=1e-9)
    assert found.sum() == pytest.approx(table[-1] - table[0], abs=1e-9)


@given(tables)
def test_a_null_player_gets_nothing_and_twins_get_the_same(table):
    n = players(table)
    found = values(lambda s: from_table(table)(np.c_[s[:, 0] | s[:, n], s[:, 1:n]]), n + 2)
    assert found[n + 1] == 0
    assert found[0] == pytest.approx(found[n], abs=1e-9)


@given(tables)
def test_values_add_up_over_games(table):
    n, other = players(table), np.cos(table[::-1])
    total = values(from_table(table), n) + 2 * values(from_table(other), n)
    assert values(from_table(table + 2 * other), n) == pytest.approx(total, abs=1e-9)


@pytest.mark.parametrize(
    ("utility", "n", "message"),
    [
        (lambda s: s.sum(1), 21, "Too many clients for exact"),
        (lambda s: s.sum(1), 0, "at least 1"),
        (lambda s: s.sum(), 3, "one number per coalition"),
        (lambda s: np.where(s.sum(1) == 1, np.nan, 0), 3, r"coalition \[0\] has no finite utility"),
    ],
)
def test_bad_games_are_refused(utility, n, message):
    with pytest.raises(FedworthError, match=message):
        fedworth.shapley(utility, n, estimator="exact")
