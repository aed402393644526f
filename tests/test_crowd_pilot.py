import json
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedworth
from fedworth import FedworthError
from fedworth.architectures import perceptron
from fedworth.crowd import Market, Pilot, Server, describe_plan, plan
from fedworth.results import Attendance
from fedworth.simulation import Federation, Retrain, Training, load_data

ROWS = np.array([100, 150, 200, 300, 450, 800])
NAMES = list("abcdef")


def pilot_result(score, weights=ROWS, nobody=0.1, rows=ROWS, **fields):
    """The members a to f, whose coalitions score `score(total rows, typical device's rows)`."""

    def utility(members):
        total = np.maximum(members @ rows, 1)
        return np.where(members.any(1), score(total, np.maximum(members @ rows**2, 1) / total), nobody)

    result, names = fedworth.shapley(utility, len(rows)), NAMES[: len(rows)]
    members = tuple(m.model_copy(update={"client": n}) for m, n in zip(result.members, names, strict=True))
    attendance = tuple(
        Attendance(client=name, member=name, rounds=(1,), weight=weight)
        for name, weight in zip(names, weights, strict=False)
    )
    return result.model_copy(update={"members": members, "attendance": attendance, **fields})


def by_rows(rows, size=None):
    return 0.95 - 3 / np.sqrt(rows)


def devices(rows, names=None):
    return Market(0.5, np.linspace(1, 5, len(rows)), 0.3, names, rows)


RESULT = pilot_result(by_rows, metric="accuracy", rounds=10)
PILOT = Pilot(RESULT, 10, rows=2000)


@pytest.mark.parametrize("nobody", [0.1, 0.6])
def test_the_curve_is_recovered_whatever_the_baseline(nobody):
    forecast = Pilot(pilot_result(by_rows, nobody=nobody), 1, 2000).forecast(devices([500] * 20))
    assert forecast.score == pytest.approx(0.92)
    assert 0.87 < forecast.low < 0.92 < forecast.high < 0.97
    assert forecast.extrapolations == ("10,000 rows are 5 times the pilot's 2,000.",)


def test_a_short_training_gains_from_larger_devices_and_not_from_more():
    pilot = Pilot(pilot_result(lambda rows, size: 0.9 - 40 / size), 1000, 2000)
    assert pilot.forecast(devices([200] * 30)).score == pytest.approx(0.7)
    assert plan(devices([200, 200, 800, 200, 200]), pilot=pilot).admitted.sum() == 3


@pytest.mark.parametrize("power", [0.2, 0.9])
def test_the_range_covers_other_shapes(power):
    def score(rows, size=None):
        return 0.95 - 0.3 * (rows / 100) ** -power

    forecast = Pilot(pilot_result(score), 1, 2000).forecast(devices([400] * 25))
    assert forecast.low < score(10_000) < forecast.high


def test_the_range_covers_noise_in_the_members_data():
    covered = 0
    for rng in map(np.random.default_rng, range(40)):
        useful = ROWS * rng.lognormal(0, 0.3, 6)
        result = pilot_result(by_rows, rows=useful)
        forecast = Pilot(result, 1, 2000).forecast(devices([300] * 4))
        covered += forecast.low < by_rows(300 * rng.lognormal(0, 0.3, 4).sum()) < forecast.high
    assert covered >= 34


def test_a_replayed_pilot_is_allowed_to_understate_the_curve():
    def flattened(rows, size):
        return by_rows(2000) + (by_rows(rows) - by_rows(2000)) / 2.5

    for rows in ([150], [500] * 20):
        forecast = Pilot(pilot_result(flattened, game="replay"), 1, 2000).forecast(devices(rows))
        assert forecast.low < by_rows(sum(rows)) < forecast.high


@pytest.mark.parametrize("solo", [True, False])
def test_a_real_pilot_foretells_a_larger_federation(tmp_path, solo):
    (inputs, labels), test = astuple(load_data("digits"))
    sizes = np.array([30, 90, 50, 70, 40] * 4)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), sizes.cumsum())[:-1]
    held = [(name, (inputs[part], labels[part])) for name, part in enumerate(parts)]
    torch.manual_seed(0)
    model, training = perceptron([1, 8, 8], 10), Training(rate=0.3)
    run = Federation(model, dict(held[:5]), test, training).record(tmp_path / "run", solo=solo)
    pilot = Pilot(fedworth.value(run, model, test), 100)
    planned = plan(devices(sizes), pilot=pilot)
    real = Retrain(Federation(model, dict(held), test, training)).utilities(
        torch.tensor(planned.admitted[None])
    )
    assert planned.admitted.sum() >= 4
    assert planned.forecast.low < real[0, 0] < planned.forecast.high
    assert ("without solo runs" in " ".join(describe_plan(planned))) != solo


def test_extrapolation_is_named():
    assert PILOT.forecast(devices([300] * 6)).extrapolations == ()
    (near,), (far,) = (PILOT.forecast(devices([size])).extrapolations for size in (1000, 5))
    assert near == "A typical row is on a device of 1,000 rows, and the pilot's members held 100 to 800."
    assert "The range does not cover" in far


def test_members_of_like_size_lend_no_slope_to_noise():
    rows, rng = np.array([300, 301, 299, 300, 302, 298]), np.random.default_rng(0)
    for _ in range(10):
        result = pilot_result(lambda n, _: by_rows(n) + rng.normal(0, 0.002, len(n)), rows, rows=rows)
        assert Pilot(result, 1, 1800).forecast(devices([1800])).score == pytest.approx(
            by_rows(1800), abs=0.02
        )


def test_a_loss_is_forecast_as_a_loss_and_an_accuracy_stays_below_one():
    result = pilot_result(
        lambda n, _: -0.2 - 10 / n**0.5, nobody=-2, metric="log-loss", higher_is_better=False
    )
    planned = plan(devices([625] * 4), 50, pilot=Pilot(result, 3, 2000))
    assert planned.forecast.low < planned.forecast.score == pytest.approx(0.4)
    assert planned.forecast.high > 0.4
    assert planned.utility + planned.total_cost == pytest.approx(3 * 160)
    steep = Pilot(pilot_result(lambda n, _: 1.1 - 6 / n**0.5, metric="accuracy"), 1, 2000)
    assert steep.forecast(devices([500] * 200)).high == 1


@given(st.lists(st.integers(50, 900), min_size=1, max_size=12), st.floats(0.5, 500), st.floats(0.2, 1))
def test_the_best_rate_beats_a_fine_grid(rows, point_worth, threshold):
    market = devices(rows)
    best = plan(market, threshold=threshold, min_devices=1, pilot=Pilot(RESULT, point_worth, 2000))
    entries = market.rates_for(threshold)

    def utility(rate):
        admitted = entries <= rate
        paid = rate * (1 - market.replies(rate)[admitted]).sum()
        return point_worth * 100 * (by_rows(market.rows[admitted].sum()) - 0.1) - paid

    grid = np.union1d(entries, np.geomspace(entries.min(), 2 * entries.max(), 300))
    assert best.utility == pytest.approx(max(map(utility, grid)))


def test_further_devices_sum_to_the_whole_market():
    market = Market(0.5, [1, 2, 9, 9, 20], 0.3, list("vwxyz"), [400, 500, 300, 400, 900])
    best = plan(market, pilot=PILOT)
    steps = best.further()
    assert (list(best.asked), [step.devices for step in steps]) == (["v", "w"], [("x", "y"), ("z",)])
    assert [step.score for step in steps] == pytest.approx([0.875, 0.89])
    assert [step.worth for step in steps] == pytest.approx([25, 15])
    assert best.total_cost + sum(step.cost for step in steps) == pytest.approx(
        plan(market, steps[-1].rate).total_cost
    )
    assert best.further(1) == steps[:1]


@pytest.mark.parametrize(
    ("weights", "listed", "rows"),
    [
        (ROWS, {"c": 200}, None),  # one member shows that the weights are rows
        (np.ones(6), dict(zip(NAMES, ROWS, strict=True)), None),
        (ROWS / 2000, dict(zip(NAMES, ROWS, strict=True)), None),
        (ROWS / 50, {}, 2000),  # steps
        (np.ones(6), {"a": 7}, dict(zip(NAMES, ROWS, strict=True))),
    ],
)
def test_the_pilots_rows_are_found_whatever_its_weights(weights, listed, rows):
    market = devices([10_000 - sum(listed.values()), *listed.values()], ["other", *listed])
    assert Pilot(pilot_result(by_rows, weights), 1, rows).forecast(market).score == pytest.approx(0.92)


@pytest.mark.parametrize(("weights", "names"), [(ROWS, None), (ROWS / 50, NAMES), (np.ones(6), "abcxyz")])
def test_weights_are_not_just_taken_for_rows(weights, names):
    with pytest.raises(FedworthError, match="the pilot's are not known"):
        plan(devices(ROWS, names), pilot=Pilot(pilot_result(by_rows, weights), 1))


def test_without_rows_devices_are_counted_and_a_member_of_no_weight_is_not():
    weights = np.array([100, 100, 100, 100, 0])
    forecast = Pilot(pilot_result(by_rows, weights, rows=weights), 1).forecast(Market([1] * 9, 1, 0.5))
    assert (forecast.score, forecast.unit, forecast.pilot_data) == (pytest.approx(0.85), "devices", 4)


def test_a_large_sampled_pilot_will_do():
    result = fedworth.shapley(lambda m: 0.9 - 0.4 / np.sqrt(m.sum(1).clip(0.25)), 70, budget=300)
    assert Pilot(result, 1).forecast(Market([1] * 100, 1, 0.5)).score == pytest.approx(0.86)


@pytest.mark.parametrize(
    ("result", "terms", "message"),
    [
        (
            pilot_result(by_rows, nobody=0.9),
            {},
            "gained nothing: its score is 0.8829 against a baseline of 0.9",
        ),
        (pilot_result(by_rows, rows=ROWS[:2]), {}, "too few coalition sizes"),
        (fedworth.shapley(lambda m: m.sum(1) ** 0.5, 6, "leave-one-out"), {}, "too few coalition sizes"),
        (pilot_result(lambda n, _: 0.8 + 0 * n), {}, "does not rise"),
        (pilot_result(lambda n, _: 0.8 - n / 1e5), {}, "does not rise"),
        (pilot_result(lambda n, _: 0.8 + 0.01 * np.sin(n) + n / 1e6), {}, "does not rise"),
        (RESULT, {"point_worth": 1e-3}, "Nobody would join at a rate worth paying.*A point"),
        (RESULT, {"point_worth": -1}, "The worth of a point"),
        (RESULT, {"rows": {"a": 100}}, "leave out its member 'b'"),
        (RESULT, {"rows": 0}, "The pilot's rows must be"),
        (RESULT.model_copy(update={"utilities": {"xyz": 1}}), {}, "damaged"),
        ({"a": 0.3}, {}, "A pilot is the result of a valuation"),
    ],
)
def test_refusals(result, terms, message):
    with pytest.raises(FedworthError, match=message):
        plan(devices(ROWS), pilot=Pilot(result, **{"point_worth": 10, "rows": 2000} | terms))


def test_a_pilot_takes_the_place_of_an_assumed_worth():
    with pytest.raises(FedworthError, match="not both"):
        plan(devices(ROWS), pilot=PILOT, server=Server())
    with pytest.raises(FedworthError, match="must be a Pilot"):
        plan(devices(ROWS), pilot=RESULT)


def test_the_command_line_plans_as_the_library_does(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RESULT.save("pilot.json")
    lines = [f"{name},0.5,{cost},0.3,900" for name, cost in zip("vwxyz", range(1, 6), strict=True)]
    (tmp_path / "devices.csv").write_text("\n".join(["device,time,cost,weight,Samples", *lines]))
    (tmp_path / "rows.csv").write_text(
        "member;rows\n" + "\n".join(map("{};{}".format, NAMES, ROWS, strict=True))
    )
    command = "crowd", "plan", "devices.csv", "--pilot", "pilot.json", "--point-worth", 10
    expected = plan(devices([900] * 5, list("vwxyz")), pilot=PILOT)

    assert "If the weights are rows, the total is 2000." in cli(*command)[2]
    words = cli(*command, "--pilot-rows", "rows.csv", "--plot", "rates.svg")[1]
    assert words.splitlines()[:7] == describe_plan(expected)
    assert "This extrapolates beyond the pilot." in words
    assert "Next device" in words
    assert "Expected accuracy" in (tmp_path / "rates.svg").read_text()
    planned = json.loads(cli(*command, "--pilot-rows", 2000, "--pilot-theta", 0.9, "--json")[1])
    assert planned["forecast"]["score"] == pytest.approx(expected.forecast.score)
    assert [step["cost"] for step in planned["further"]] == [step.cost for step in expected.further()]
    assert planned["rounds"] == np.ceil(10 * 0.1 / (1 - expected.worst_theta))
    assert "Leave out --beta" in cli(*command, "--beta", 5)[2]
    assert "plain digits" in cli(*command, "--pilot-rows", "2,000")[2]
