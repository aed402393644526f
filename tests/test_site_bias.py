"""The warning sign for a site that favours its owner."""

import numpy as np
import pytest

import fedworth

SITES = ["a", "b", "c", "d"]


@pytest.fixture
def valued(tmp_path):
    """Each client moves a weight of its own, so a site can tell who is in a model."""
    with fedworth.Recorder(tmp_path, {"w": np.zeros(4)}) as recorder:
        sent = {site: {"w": np.eye(4)[place]} for place, site in enumerate(SITES)}
        recorder.add_round(sent, dict.fromkeys(SITES, 1), {"w": np.full(4, 0.25)})

    def value(points, names=SITES, **options):
        """`points` are [sites, clients]: what each site gives a model for having that client in it."""

        def evaluate(weights):
            return {name: (row @ (weights["w"] > 0), 100) for name, row in zip(names, points, strict=False)}

        return fedworth.value(tmp_path, evaluate=evaluate, game="or", **options)

    return value


def flagged(result):
    return [sign.client for sign in result.signs if sign.kind == "site-bias"]


def with_favour(*favours):
    return 1 + np.random.default_rng(0).normal(0, 0.02, (4, 4)) + np.diag(favours)


def test_a_site_that_favours_its_owner_gets_a_sign_and_is_still_paid(valued):
    result = valued(with_favour(0, 1, 0, 0), ["a", "B", "c", "d"])
    assert flagged(result) == ["b"]
    # The site is a quarter of the test rows, and lifts its owner 3/4 above the average member, in 4.25.
    assert "about 4% of the whole gain" in str(result.signs_by_member["b"][-1])
    assert not result.signs_by_member["b"][-1].can_stop_pay


def test_sites_that_agree_or_all_favour_their_owners_get_none(valued):
    assert not flagged(valued(with_favour(0, 0, 0, 0)))
    assert not flagged(valued(with_favour(3, 3, 3, 3)))
    assert not flagged(valued(with_favour(0, 0, 0, 0) + np.array([0, 2, 0, 0])))  # all prefer b


def test_an_odd_site_whose_owner_the_others_mark_down_as_far_gets_none(valued):
    points = with_favour(0, 1, 0, 0)
    points[[0, 2, 3], 1] = 0
    assert not flagged(valued(points))


def test_it_needs_three_sites_and_one_named_as_the_client(valued):
    assert not flagged(valued(with_favour(0, 1, 0, 0), ["a", "b"]))
    assert not flagged(valued(with_favour(0, 1, 0, 0), ["a", "north", "c", "d"]))


def test_a_site_favours_the_payee_of_its_client(valued):
    policy = fedworth.Policy(game="or", roster={"b": "Beta Ltd"})
    assert "site-bias" in {
        s.kind for s in valued(with_favour(0, 1, 0, 0), policy=policy).signs_by_member["Beta Ltd"]
    }
