import decimal
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedworth import FedworthError, pay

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
