"""Files written by format version 1. They are never rewritten, and must always open."""

from decimal import Decimal
from pathlib import Path

import pytest

import fedworth

STORED = Path(__file__).parent / "stored"


def test_a_run_of_version_1_is_valued_as_it_was():
    saved = fedworth.Result.load(STORED / "result.json")
    again = fedworth.value(STORED / "run", game="or", estimator="surrogate", budget=20, policy=saved.policy)
    assert (again.run, again.test_sha256, again.agreed_policy) == (
        saved.run,
        saved.test_sha256,
        saved.policy.sha256,
    )
    assert again.values == pytest.approx(saved.values, abs=1e-6)


def test_a_result_and_its_statements_of_version_1_verify():
    checked = fedworth.verify(STORED / "result.json", STORED / "statements")
    assert checked.statements == ("client-1",)
    assert sum(checked.payout.amounts.values()) == Decimal("1000.00")


def test_a_result_by_the_first_revision_of_replay_is_rescored_by_that_revision():
    saved, run = fedworth.Result.load(STORED / "replay-1/result.json"), STORED / "replay-1/run"
    assert fedworth.verify(saved, run=run).largest_difference < 1e-6
    assert fedworth.value(run).values != pytest.approx(saved.values, abs=0.01)
