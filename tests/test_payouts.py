import csv
import decimal
import itertools
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import fedworth
from fedworth import FedworthError, Policy, pay
from fedworth.results import Attendance, Sign
from tests.federations import TEST

values = st.dictionaries(
    st.text("abc12", min_size=1, max_size=3),
    st.floats(-1e6, 1e6) | st.sampled_from([1.0, 1e-300]),
    min_size=1,
).filter(lambda found: max(found.values()) > 0)
pots = st.integers(1, 10**18).map(lambda cents: Decimal(cents) / 100)


@given(values, pots)
def test_amounts_are_whole_cents_that_sum_to_the_pot_and_are_within_a_cent_of_the_due(values, pot):
    amounts = pay(values, pot).amounts
    total = sum(Fraction(value) for value in values.values() if value > 0)
    assert sum(amounts.values()) == pot
    for client, amount in amounts.items():
        assert amount.as_tuple().exponent == -2
        assert abs(Fraction(amount) - Fraction(max(values[client], 0)) / total * Fraction(pot)) < Fraction(
            1, 100
        )
        assert values[client] > 0 or amount == 0


@given(values, pots, st.randoms())
def test_the_order_of_members_changes_nothing(values, pot, random):
    shuffled = dict(random.sample(list(values.items()), len(values)))
    assert pay(shuffled, pot).amounts == pay(values, pot).amounts


def test_an_odd_cent_goes_by_name_whatever_the_decimal_context():
    with decimal.localcontext(prec=2):
        amounts = pay({"c": 1, "a": np.float32(1), "b": Decimal(1)}, "1000").amounts
    assert amounts == {"a": Decimal("333.34"), "b": Decimal("333.33"), "c": Decimal("333.33")}


@pytest.mark.parametrize("pot", ["2500.50", " 2500.5 ", 2500.5, Decimal("2500.500"), Decimal("2.5005E+3")])
def test_pots_as_people_give_them(pot):
    assert pay({"a": 1}, pot).amounts["a"] == Decimal("2500.50")


@pytest.mark.parametrize(
    "pot",
    [
        0,
        "0.00",
        -5,
        "",
        "ten",
        "nan",
        float("inf"),
        Decimal("NaN"),
        "1.005",
        "1,000",
        "10.000",
        "1e999999",
        True,
        None,
    ],
)
def test_a_pot_must_be_a_positive_amount(pot):
    with pytest.raises(FedworthError, match="The pot"):
        pay({"a": 1}, pot)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "nobody to pay"),
        ({"a": 0, "b": -1}, "nobody to pay"),
        ({"a": 1, "b": np.nan}, "'b' must be a finite"),
    ],
)
def test_values_that_cannot_be_paid(values, message):
    with pytest.raises(FedworthError, match=message):
        pay(values, 10)


percents = st.sampled_from(["0%", "0.1%", "2.5%", "10%", "25%", "33.33%", "60%", "100%"])
limits = percents | st.sampled_from(["1", "40", "2500"])
terms = st.fixed_dictionaries(
    {},
    optional={
        "decimals": st.sampled_from([0, 2, 3, 8]),
        "equal_part": percents,
        "floor": limits,
        "cap": limits,
        "negative": st.sampled_from(["zero", "shift"]),
    },
)
any_values = st.dictionaries(
    st.text("abc12", min_size=1, max_size=3),
    st.floats(-1e6, 1e6) | st.integers(-2, 3),
    min_size=1,
    max_size=8,
)


@settings(max_examples=500)
@given(any_values, st.integers(1, 10**4) | st.integers(1, 10**20), terms, st.randoms())
def test_the_rules_hold_for_any_values_pot_and_policy(values, pot, terms, random):
    rulings = {name: "exclude" for name in list(values)[1:] if random.random() < 0.15}
    try:
        policy = Policy(**terms, rulings=rulings)
    except FedworthError:
        reject()
    scale = 10**policy.decimals
    floor, cap = (
        Fraction(limit[:-1]) * pot * scale / 100 if "%" in limit else Fraction(limit) * scale
        for limit in (policy.floor, policy.cap)
    )
    floor, cap = math.floor(floor), math.ceil(cap)
    counted = {name: Fraction(value) for name, value in values.items() if name not in rulings}
    shift = max(0, -min(counted.values())) if policy.negative == "shift" else 0
    claims = {name: max(0, value + shift) for name, value in counted.items()}
    base = Fraction(policy.equal_part[:-1]) * pot * scale / 100 / len(claims)
    most = sum(cap if claim else min(cap, max(floor, base)) for claim in claims.values())
    if not floor * len(claims) <= pot * scale <= most:
        with pytest.raises(FedworthError, match=r"floor|cap|nobody to pay"):
            pay(values, pot, policy)
        return

    amounts = pay(values, pot, policy).amounts
    units = {name: Fraction(amount) * scale for name, amount in amounts.items()}
    assert sum(units.values()) == pot * scale
    assert all(amount.as_tuple().exponent == -policy.decimals for amount in amounts.values())
    assert all(units[name] == 0 for name in rulings)
    assert all(max(floor, min(cap, base) - 1) <= units[name] <= cap for name in claims)
    for a, b in itertools.permutations(claims, 2):
        assert claims[a] <= claims[b] or units[a] >= units[b]
        if floor < units[a] < cap and floor < units[b] < cap:  # one rate for all between the limits
            assert abs((units[a] - base) * claims[b] - (units[b] - base) * claims[a]) <= claims[a] + claims[b]
    assert pay(dict(random.sample(list(values.items()), len(values))), pot, policy).amounts == amounts


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({}, ["600.00", "300.00", "100.00", "0.00"]),
        ({"equal_part": "20%"}, ["530.00", "290.00", "130.00", "50.00"]),
        ({"cap": "40%"}, ["400.00", "400.00", "200.00", "0.00"]),
        ({"floor": 125}, ["500.00", "250.00", "125.00", "125.00"]),
        ({"negative": "shift"}, ["500.00", "312.50", "187.50", "0.00"]),
        ({"rulings": {"a": "exclude"}, "currency": "jpy"}, ["0", "750", "250", "0"]),
    ],
)
def test_known_splits(terms, expected):
    amounts = pay({"a": 6, "b": 3, "c": 1, "d": -2}, 1000, Policy(**terms)).amounts
    assert list(map(str, amounts.values())) == expected


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"floor": "400"}, "floor of 400.00 for each of 3 members takes 1,200.00"),
        ({"cap": "30%"}, "cap of 30% for each of 3 members lets only 900.00"),
        ({"cap": "40%"}, "all 2 members of positive value at its cap of 40%, 200.00 is left"),
        ({"negative": "refuse"}, "'c' has the negative value -1"),
        ({"rulings": {"A": "pay"}}, "ruling on 'A', which is not a member"),
        ({"rulings": dict.fromkeys("abc", "exclude")}, "excludes every member"),
        ({"roster": {"a": "b"}}, "roster needs a result"),
    ],
)
def test_an_infeasible_policy_is_refused_naming_the_conflict(terms, message):
    with pytest.raises(FedworthError, match=message):
        pay({"a": 2, "b": 1, "c": -1}, 1000, Policy(**terms))


def test_a_range_is_the_interval_of_the_share_in_money(trained, run):
    result = fedworth.value(run, trained.model, TEST)
    for member, ends in pay(result, 10**6).ranges.items():
        assert list(map(float, ends)) == pytest.approx(np.array(result.share_intervals[member]) * 10**6)
    assert {high for _, high in pay(result, 100, Policy(cap="25%")).ranges.values()} == {25}


def test_the_csv_holds_no_formula(tmp_path):
    names = ["=1+1", " @x", "-2", "+3", "a;=1", 'b,"c"', "医院", "<b>x</b>"]
    pay(dict.fromkeys(names, 1), 8).save_csv(tmp_path / "pay.csv")
    with (tmp_path / "pay.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["member"] for row in rows] == [f"'{name}" for name in names[:4]] + names[4:]
    assert {row["amount"] for row in rows} == {"1.00"}
    with pytest.raises(FedworthError, match="already exists"):
        pay({"a": 1}, 8).save_csv(tmp_path / "pay.csv")


def signed(value, *signs, alone=None, ids="z", **fields):
    """A result in which `a` has the value 1 and `z`, the payee of `ids`, has `value`."""
    result = fedworth.shapley(lambda coalitions: coalitions @ [1.0, value], n=2)
    a, z = result.members
    members = a.model_copy(update={"client": "a"}), z.model_copy(update={"client": "z", "alone": alone})
    payees = {"a": "a"} | dict.fromkeys(ids, "z")
    attendance = tuple(Attendance(client=c, member=m, rounds=(1,), weight=1) for c, m in payees.items())
    made = tuple(Sign(**{"client": "z", "evidence": "did so."} | sign) for sign in signs)
    return result.model_copy(update={"members": members, "attendance": attendance, "signs": made} | fields)


ECHO, UNPROVEN = ({"kind": kind, "no_training": True} for kind in ("echo", "unproven"))
NOISY = UNPROVEN | {"noisy_solo": True}
ZEROS_OR_NOISE = {"kind": "no-update", "no_training": True}  # as release 0.2.0 stored it
UNCHANGED = ZEROS_OR_NOISE | {"unchanged": True}
MISSING, LATE, BORROWED = ({"kind": f"solo-{fault}"} for fault in ("missing", "late", "copy"))
STOPS = None


@pytest.mark.parametrize(
    ("value", "sign", "alone", "terms", "expected"),
    [
        (1, ECHO, None, {}, STOPS),
        (-0.5, ECHO, None, {}, 0),
        (-0.5, ECHO, None, {"floor": 1}, STOPS),
        (1, ECHO, 1, {}, STOPS),
        (1, ECHO, None, {"no_training": "exclude"}, 0),
        (1, UNPROVEN, None, {}, STOPS),
        (-0.5, UNPROVEN, None, {}, STOPS),
        (1, UNPROVEN, 1, {}, STOPS),
        (1, UNPROVEN, None, {"no_training": "pay"}, 50),
        (1, NOISY, 1, {}, 50),
        (1, NOISY, 1, {"no_training": "exclude"}, 50),
        (1, NOISY, 0.01, {}, STOPS),
        (1, NOISY, None, {}, STOPS),
        (-0.5, NOISY, 0, {}, 0),
        (-0.5, NOISY, 0, {"equal_part": "50%"}, STOPS),
        (0.1, UNCHANGED, None, {}, 0),
        (0.1, UNCHANGED, None, {"equal_part": "1%"}, STOPS),
        (-0.5, MISSING, None, {}, STOPS),
        (1, MISSING, None, {"no_training": "pay"}, STOPS),
        (-0.5, LATE, 0, {}, STOPS),
        (1, LATE, 1, {"late_solo": "accept"}, 50),
        (1, BORROWED, 1, {"late_solo": "accept"}, STOPS),
        (1, {"kind": "non-finite"}, None, {}, 50),
    ],
)
def test_what_each_sign_does_to_a_payout(value, sign, alone, terms, expected):
    result = signed(value, sign, alone=alone)
    if expected is STOPS:
        with pytest.raises(FedworthError, match=r"'z' would be paid .* z did so\. .*\[rulings\]"):
            pay(result, 100, Policy(**terms))
    else:
        assert pay(result, 100, Policy(**terms)).amounts["z"] == expected


@pytest.mark.parametrize("sign", [ECHO, UNPROVEN, UNCHANGED, MISSING, LATE, BORROWED])
def test_a_ruling_settles_any_sign(sign):
    paid, excluded = (pay(signed(3, sign), 100, Policy(rulings={"z": word})) for word in ("pay", "exclude"))
    assert (paid.amounts["z"], excluded.amounts["z"]) == (75, 0)
    assert paid.remarks["z"].endswith("the policy says to pay it.")
    assert excluded.remarks["z"] == "Excluded by the policy."


def test_an_echo_cannot_hide_behind_another_id_of_its_payee_and_an_unchanged_model_need_not():
    policy = Policy(roster={"y": "z"})
    assert pay(signed(1, UNCHANGED | {"client": "y"}, ids="yz"), 100, policy).amounts["z"] == 50
    with pytest.raises(FedworthError, match=r"'z' would be paid .* y did so"):
        pay(signed(1, ECHO | {"client": "y"}, ids="yz"), 100, policy)


def test_a_result_from_before_solo_runs_keeps_its_amounts_and_remarks():
    replayed = signed(1, ZEROS_OR_NOISE, game="replay")
    assert pay(replayed, 100).amounts["z"] == 0
    assert pay(replayed, 100).remarks["z"] == (
        "It sent only zeros or noise, and its value is within sampling error of zero, so it counts as zero."
    )
    assert pay(replayed, 100, Policy(no_training="pay")).remarks["z"] == (
        "It shows no training of its own, and the policy says to pay it. "
        "But replay gives zeros and noise no value, which a ruling does not change."
    )
    assert pay(signed(1e-12, ZEROS_OR_NOISE, game="or"), 10**15).amounts["z"] == 0
    with pytest.raises(FedworthError, match="'z' would be paid"):
        pay(signed(1, ZEROS_OR_NOISE, game="or"), 100)
