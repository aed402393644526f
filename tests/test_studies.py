import json

import numpy as np
import pandas as pd
import pytest

import fedworth
from fedworth.simulation import Retrain, Training, federate
from fedworth.studies import fidelity, paper
from fedworth.studies.referee import compare, distance, misallocated


def test_the_errors_of_a_split():
    assert misallocated(np.array([3.0, 1, -1]), np.array([1.0, 1, 0])) == 0.25
    assert distance(np.array([3.0, 1]), np.array([2.0, 2])) == pytest.approx(0.125**0.5)


def test_a_method_of_ones_own_is_held_against_retraining():
    federation = federate("digits", "label-flipper", 4, training=Training(rounds=5, epochs=2, rate=0.2))
    truth = fedworth.shapley(Retrain(federation))
    errors = compare(federation, {"oracle": lambda run: truth.values})["misallocated"]
    assert errors["oracle"] == pytest.approx(0)
    assert errors["replay"] < 0.05 < 0.2 < errors["equal"]


def test_reproduce_writes_its_tables_and_plots_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "PAPER_SPLITS", ["label-noise"])
    monkeypatch.setattr(fidelity, "HARD_SPLITS", ["shards"])
    out = tmp_path / "out"
    command = [
        "reproduce",
        out,
        "--quick",
        "--data",
        "digits",
        "--clients",
        5,
        "--study",
        "paper",
        "--study",
        "fidelity",
    ]
    status, printed, _ = cli(*command)
    assert status == 0
    assert "Scaled down" in printed
    plots = {"fidelity", *(f"paper-{name}" for name in ("aed", "med", "permutations", "time", "values"))}
    assert {path.stem for path in out.glob("*.png")} == plots

    summary = pd.read_csv(out / "paper-summary.csv").query("rounds == 10").set_index("method")
    shares = summary.filter(like="share_")
    assert len(summary) == 9
    assert shares.sum(axis=1).tolist() == pytest.approx([1] * 9, abs=1e-4)
    assert shares.loc["OR"].tolist() == pytest.approx(shares.loc["Adjusted OR"].tolist())
    assert summary.loc["equal", "aed"] == pytest.approx(
        np.linalg.norm(shares.loc["Exact Federated"] - 0.2), rel=1e-3
    )
    assert summary.loc["Adjusted OR-TMC", "permutations"] >= 10

    for study in (paper, fidelity):
        monkeypatch.setattr(study, "federate", None)
    assert json.loads(cli(*command, "--json")[1])["scaled_down"] is True
    assert "other data, settings or methods" in cli(*command, "--seed", 1)[2]
    assert "not empty" in cli("reproduce", tmp_path, "--data", "digits")[2]
