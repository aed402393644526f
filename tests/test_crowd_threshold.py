import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import brentq

from fedworth import FedworthError
from fedworth.crowd import optimal_accuracy, participation, rounds_needed

settings = st.tuples(
    st.integers(1, 500),
    st.floats(0.01, 1),
    st.floats(0, 5),
    st.floats(-2, 0),
    st.floats(0, 0.45),
    st.floats(0.5, 1),
)


def equation_4(theta, joining, gamma, eta, zeta):
    return gamma * (1 - 10 ** -(eta * (1 - theta) + zeta)) + (1 - theta) * joining


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ((20, 1, 1, 0, 0.1, 0.9), (0.534242470, 10.856061740, 5.714122081)),
        ((20, 1, 3, 0, 0.1, 0.9), (0.544076264, 11.101906588, 6.018745299)),
        ((100, 0.5, 0.5, -1, 0, 1), (0.484107959, 48.410795884, 22.714013990)),
        ((20, 1, 0, 0, 0.1, 0.9), (0.55, 11.25, 5.0625)),
        ((5, 1, 1, -1, 0.1, 0.9), (0.234160613, 0.838503830, -0.072432029)),
        ((20, 1, 1, 0, 0.1, 0.4), (0.4, 20, 12.748811357)),
        ((2, 1, 1, -1, 0.1, 0.9), (0.1, 0, -0.258925412)),
    ],
)
def test_reference_values(setting, expected):
    best = optimal_accuracy(
        **dict(zip(["devices", "gamma", "eta", "zeta", "low", "high"], setting, strict=True))
    )
    assert (best.theta, best.participants, best.objective) == pytest.approx(expected, abs=1e-8, rel=0)


@given(settings, st.none() | st.integers(13, 80))
def test_the_threshold_beats_a_fine_grid(setting, max_rounds):
    devices, gamma, eta, zeta, low, high = setting
    best = optimal_accuracy(*setting, max_rounds=max_rounds, constant=1)
    grid = np.linspace(low, min(high, 1 - math.log(1000) / (max_rounds or math.inf)), 20_001)
    utilities = equation_4(grid, devices * (grid - low) / (high - low), gamma, eta, zeta)
    assert best.objective >= utilities.max() - 1e-9
    assert low <= best.theta <= high
    assert best.rounds <= (max_rounds or math.inf)


@given(settings)
def test_the_closed_form_is_the_root_of_equation_5(setting):
    devices, gamma, eta, zeta, low, high = setting

    def residual(theta):
        pull = math.log(10) * gamma * eta * 10 ** -(eta * (1 - theta) + zeta) * (high - low)
        return devices * (1 - 2 * theta + low) - pull

    assume(residual(low) > 0 > residual(high))
    assert optimal_accuracy(*setting).theta == pytest.approx(
        brentq(residual, low, high, xtol=1e-14), abs=1e-11
    )


@given(st.lists(st.floats(0, 1).map(lambda x: round(x, 2)), max_size=30), st.none() | st.integers(10, 50))
def test_a_measured_threshold_beats_a_fine_grid(measured, max_rounds):
    measured = np.array([0.3, *measured])
    best = optimal_accuracy(measured=measured, eta=2, max_rounds=max_rounds, constant=1)
    grid = np.linspace(measured.min(), 1 - math.log(1000) / (max_rounds or math.inf), 5001)
    assert best.objective >= equation_4(grid, (measured <= grid[:, None]).sum(1), 1, 2, 0).max() - 1e-12
    assert best.participants == (measured <= best.theta).sum()
    assert best.rounds <= (max_rounds or math.inf)


def test_a_long_uniform_list_gives_the_uniform_answer():
    listed = optimal_accuracy(measured=np.linspace(0.1, 0.9, 10_000))
    assert listed.theta == pytest.approx(optimal_accuracy(10_000).theta, abs=1e-3)


def test_a_cap_is_met_exactly_and_reported():
    capped = optimal_accuracy(max_rounds=10, constant=1)
    assert (capped.rounds, capped.capped, capped.theta) == (10, True, pytest.approx(1 - math.log(1000) / 10))
    assert not optimal_accuracy(max_rounds=100, constant=1).capped


def test_rounds_and_participation():
    assert rounds_needed([0, 0.75], epsilon=math.exp(-2), constant=3) == pytest.approx([6, 24])
    assert participation([0, 0.3, 1]) == pytest.approx([0, 5, 20])


@pytest.mark.parametrize("extreme", [{"eta": 1e15}, {"eta": 1e-300}, {"zeta": -100}, {"gamma": 5e-324}])
def test_extreme_settings_stay_finite(extreme):
    best = optimal_accuracy(**extreme)
    assert 0.1 <= best.theta <= 0.55
    assert math.isfinite(best.objective)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"gamma": 1.5}, "`gamma` must be above 0 and at most 1, not 1.5"),
        ({"gamma": "1"}, "`gamma`"),
        ({"eta": -1}, "`eta`"),
        ({"zeta": 0.1}, "`zeta`"),
        ({"low": math.nan}, "`low`"),
        ({"low": 0.9}, "must be below `high`"),
        ({"devices": 2.5}, "whole number"),
        ({"epsilon": 1}, "`epsilon`"),
        ({"max_rounds": 6, "constant": 1}, "even exact local solutions take 6.908"),
        ({"max_rounds": 7, "constant": 1}, "Nobody would join.*at least 8 rounds"),
        ({"max_rounds": 100}, "Rounds depend on the task"),
        ({"measured": [0.5, 1.2]}, r"not 1.2 \(entry 2\)"),
        ({"measured": []}, "Nobody would join"),
        ({"measured": [0.5], "devices": 3}, "Leave those out"),
    ],
)
def test_refusals(setting, message):
    with pytest.raises(FedworthError, match=message):
        optimal_accuracy(**setting)
