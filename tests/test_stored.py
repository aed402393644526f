"""Files written by each version of a format. They are never rewritten, and must always open."""

from decimal import Decimal
from pathlib import Path

import pytest
import torch

import fedworth
from fedworth.run import Solo

STORED = Path(__file__).parent / "stored"


def test_a_run_of_version_1_is_valued_as_it_was():
    saved = fedworth.Result.load(STORED / "result.json")
    again = fedworth.value(STORED / "run", game="or", baseline="initial", estimator="surrogate", budget=20)
    assert (again.run, again.test_sha256, again.agreed_policy) == (
        saved.run,
        saved.test_sha256,
        saved.policy.sha256,
    )
    assert again.values == pytest.approx(saved.values, abs=1e-6)


def test_a_result_and_its_statements_of_version_1_verify():
    checked = fedworth.verify(STORED / "result.json", STORED / "statements", run=STORED / "run")
    assert "rules of its time" in checked.notes[0]
    assert checked.statements == ("client-1",)
    assert sum(checked.payout.amounts.values()) == Decimal("1000.00")


def test_a_result_of_another_revision_pays_and_names_the_release_that_rescores_it():
    saved = fedworth.Result.load(STORED / "replay-1/result.json")
    assert sum(fedworth.verify(saved, pot="100.00").payout.amounts.values()) == 100
    with pytest.raises(fedworth.FedworthError, match=r"fedworth 0\.1\.0"):
        fedworth.verify(saved, run=STORED / "replay-1/run")


def test_a_run_of_version_2_opens_whole():
    run = fedworth.Run(STORED / "run-2")
    assert run.fingerprint == "1fb12f15298c7c91bf7b73f1ffee55902430a4788f3fda31b2f693d33240da42"
    assert (run.server.name, run.columns, run.classes) == ("other", ("age", "dose"), ("well", "ill"))
    assert (run.clients, [round_.has_models for round_ in run.rounds]) == ((7, "alice"), [True, False])
    assert run.solos == {
        7: (Solo(2, after_round=1, late=True),),
        "alice": (Solo(1, after_round=0, late=False), Solo(4, after_round=0, late=False)),
        "never": (Solo(2, after_round=0, late=False),),
    }
    assert run.solo_model("alice")["weight"][0].tolist() == pytest.approx([2, 1])
    assert run.solo_model(7)["bias"].tolist() == [0, 0]


def run_2_inputs():
    rows = torch.tensor([[1.0, 0], [0, 1], [1, 2], [-1, 0], [0, -2], [-2, 1]])
    return {"model": torch.nn.Linear(2, 2), "test": (rows, torch.tensor([0, 0, 0, 1, 1, 1]))}


def test_a_result_of_version_2_its_payout_and_its_statement_verify():
    folder = STORED / "result-2"
    checked = fedworth.verify(
        folder / "payout.json", folder / "2-alice.html", run=STORED / "run-2", **run_2_inputs()
    )
    assert checked.result_sha256 == fedworth.Result.load(folder / "result.json").sha256
    assert (checked.statements, checked.rescored, checked.payout.total) == (("alice",), True, 1500)


def test_a_result_of_version_3_on_sampled_rows_its_payout_and_its_statement_verify():
    folder = STORED / "result-3"
    saved = fedworth.Result.load(folder / "result.json")
    checked = fedworth.verify(folder / "payout.json", folder / "1-client-1.html", run=STORED / "replay-1/run")
    assert saved.row_sample.rows == (200, 200, 40, 40, 200)
    assert checked.result_sha256 == saved.sha256
    assert checked.largest_difference < 1e-9
    assert (checked.statements, checked.payout.amounts["client-1"]) == (("client-1",), Decimal("158.65"))
