import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import lambertw

from fedworth import FedworthError
from fedworth.crowd import DataWorth, Market, Server, lowest_rate, plan, read_market

devices = st.tuples(st.floats(0.01, 5), st.floats(0.2, 5), st.floats(0.05, 0.95), st.integers(1, 1000))
markets = st.lists(devices, min_size=1, max_size=8).map(np.transpose).map(lambda c: Market(*c[:3], rows=c[3]))
settings = st.sampled_from([10, 100, 1e4]), st.floats(1, 20), st.floats(0, 0.6), st.floats(-1, 0)
servers = st.builds(Server, *settings) | st.builds(DataWorth, *settings)
thresholds = st.just(1.0) | st.floats(0.05, 0.9)
THREE = Market([0.4, 0.8, 1], [1.2, 1.5, 5], [0.3, 0.5, 0.3], ["a", "b", "c"])


def worth(market, server, admitted, worst):
    share = admitted @ market.data / market.data.sum() if isinstance(server, DataWorth) else 1
    return server.beta * share**0.5 * (1 - 10 ** -(server.a * server.delta * (1 - worst) + server.b))


def outcomes(market, server, threshold, rates):
    """(admitted, payment, utility) at each rate, straight from the equations and Lambert's W."""
    rates = rates[:, None]
    g = (rates + market.communication) / market.computation - 1
    theta = np.where(g > 1, -1 / lambertw(-np.exp(-np.clip(g, 1 + 1e-9, 700)), -1).real, 1)
    admitted = (rates * (1 - theta) >= market.costs(theta)) & (theta <= threshold) & (g.max(1) < 700)[:, None]
    payment = (rates * (1 - theta) * admitted).sum(1)
    return admitted.sum(1), payment, worth(market, server, admitted, (theta * admitted).max(1)) - payment


@given(markets, st.floats(0, 50) | st.floats(50, 1e6))
def test_best_replies_beat_a_fine_grid(market, rate):
    grid, replies = np.geomspace(1e-9, 1, 20_000)[:, None], market.replies(rate)
    utilities = rate * (1 - replies) - market.costs(replies)
    assert (utilities >= (rate * (1 - grid) - market.costs(grid)).max(0) - 1e-9).all()
    assert market.utilities(rate) == pytest.approx(utilities, abs=1e-9)


def test_best_replies_solve_their_equation_where_lambert_w_fails_too():
    g = np.geomspace(1.001, 1e12, 20_000)
    theta = Market(1, 2 * 1.5 / (g + 1), 0.5).replies(1)
    assert 1 / theta + np.log(theta) == pytest.approx(g, rel=1e-13)


@given(markets, thresholds)
def test_the_lowest_rate_is_just_enough(market, threshold):
    for count in range(1, len(market) + 1):
        rate = lowest_rate(market, threshold, count)
        enough, short = (
            ((market.replies(r) <= threshold) & (market.utilities(r) >= 0)).sum()
            for r in (rate, rate * (1 - 1e-9))
        )
        assert short < count <= enough


def test_entry_rates_break_even_at_every_scale():
    for time in np.geomspace(1e-12, 1e15, 200):
        market = Market(time, 1, 0.5)
        (rate,) = market.entry_rates
        assert market.utilities(rate * (1 - 1e-9)) < 0 <= market.utilities(rate)


@given(markets, servers, thresholds, st.integers(1, 8), st.none() | st.floats(1, 4))
def test_the_best_rate_beats_a_fine_grid(market, server, threshold, wanted, slack):
    wanted = min(wanted, len(market))
    lowest = lowest_rate(market, threshold, wanted)
    budget = slack and slack * plan(market, lowest, threshold=threshold).total_cost
    best = plan(market, threshold=threshold, min_devices=wanted, budget=budget, server=server)
    entries = market.rates_for(threshold)
    rates = np.concatenate(
        [np.geomspace(lowest, 50 * lowest, 4000), entries * (1 + 1e-9), entries * (1 - 1e-9)]
    )
    count, payment, utility = outcomes(market, server, threshold, rates)
    allowed = (count >= wanted) & (payment <= (budget or math.inf))
    assert best.utility >= utility[allowed].max(initial=-math.inf) - 1e-9 * server.beta

    assert best.admitted.sum() >= wanted
    assert best.total_cost <= (budget or math.inf)
    assert best.total_cost == pytest.approx(best.rewards.sum())
    assert best.utility == pytest.approx(
        worth(market, server, best.admitted, best.worst_theta) - best.rewards.sum()
    )
    assert best.worst_theta <= threshold
    assert (market.utilities(best.rate)[best.admitted] >= 0).all()
    assert (best.rewards >= market.costs(best.thetas))[best.admitted].all()
    quoted = plan(market, float(best.quoted_rate), threshold=threshold, budget=budget)
    assert (quoted.admitted == best.admitted).all()


@pytest.mark.parametrize("beta", [1e3, 1e5, 1e7])
@pytest.mark.parametrize("kind", [Server, DataWorth])
def test_the_search_misses_no_entry_of_a_crowded_market(kind, beta):
    rng = np.random.default_rng(0)
    market, server = Market(rng.uniform(0.1, 9, 300).round(1), rng.integers(2, 4, 300), 0.3), kind(beta)
    rates = np.outer(market.entry_rates, [1 - 1e-9, 1 + 1e-9, 1.001, 2, 5]).ravel()
    count, _, utility = outcomes(market, server, 1, rates)
    assert plan(market, min_devices=20, server=server).utility >= utility[count >= 20].max() - 1e-11 * beta


def test_a_cap_on_rounds_tightens_the_threshold():
    capped = plan(THREE, 9, max_rounds=9, constant=1)
    assert (capped.joins.tolist(), list(capped.asked)) == ([True] * 3, ["a", "b"])
    assert capped.rewards[2] == 0
    assert capped.rounds <= 9 < plan(THREE, 9, constant=1).rounds
    assert plan(THREE, 9).rounds is None


def test_the_default_recruits_the_same_devices_in_any_currency():
    time, cost = np.linspace(0.2, 1, 10), np.linspace(1, 5, 10)
    euros, cents = (plan(Market(scale * time, scale * cost, 0.3)) for scale in (1, 100))
    assert 1 < euros.admitted.sum() == cents.admitted.sum() < 10
    assert cents.utility == pytest.approx(100 * euros.utility)
    assert plan(Market(time, cost, 0.3), server=Server()).admitted.sum() == 1


def test_a_device_is_worth_its_price_if_it_has_the_rows():
    small, large = (Market(0.5, [1, 1, 3], 0.3, rows=[100, 100, rows]) for rows in (10, 2000))
    assert [plan(market, server=DataWorth(30)).admitted.sum() for market in (small, large)] == [2, 3]


@pytest.mark.parametrize(("cell", "message"), [("1.200", "whole number"), ("0", "at least 1"), ("", "empty")])
def test_rows_are_counts(tmp_path, cell, message):
    (tmp_path / "devices.csv").write_text(f"time,cost,weight,num_examples\n1,2,0.3,50\n1,2,0.3,{cell}\n")
    with pytest.raises(FedworthError, match=f"row 3, column 'num_examples'.*{message}"):
        read_market(tmp_path / "devices.csv")


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"rate": 1}, "Nobody would join at the rate 1. It takes 2.07577 to bring in the first device"),
        ({"rate": 3, "min_devices": 3}, "Only 2 would join"),
        ({"rate": 9, "budget": 5}, "too small for the rate 9"),
        ({"rate": -1}, "The rate must be"),
        ({"budget": 0.5}, "Nobody would join within the budget of 0.5"),
        ({"server": Server(beta=0.1)}, "Nobody would join at a rate worth paying"),
        ({"min_devices": 4}, "only 3"),
        ({"max_rounds": 9}, "Rounds depend on the task"),
        ({"threshold": 0}, "The threshold must be"),
    ],
)
def test_refusals(terms, message):
    with pytest.raises(FedworthError, match=message):
        plan(THREE, **terms)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,1,2,1.5", "row 3, column 'nu': it must be above 0 and below 1, not 1.5"),
        ("b,-1,2,0.5", "row 3, column 'T'"),
        ("b,1,,0.5", "row 3, column 'Gamma': the cell is empty"),
        ("a,1,2,0.5", "row 3, column 'Name': 'a' is also in row 2"),
        ("Total,1,2,0.5", "sums up the table"),
    ],
)
def test_a_bad_table_is_refused_by_row_and_column(tmp_path, row, message):
    (tmp_path / "devices.csv").write_text(f"Name,T,Gamma,nu\na,1,2,0.3\n{row}\n")
    with pytest.raises(FedworthError, match=message):
        read_market(tmp_path / "devices.csv")


@pytest.mark.parametrize(
    "arguments", [([1, 2], [1, 2, 3], 0.5), ([], [], []), (1, 1, 0.5, "ab"), ("x", 1, 0.5)]
)
def test_a_malformed_market_is_refused(arguments):
    with pytest.raises(FedworthError):
        Market(*arguments)
