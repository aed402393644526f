import csv
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedworth.simulation import load_data
from fedworth.studies.crowd import READINGS, reproduce

EXAMPLES = Path(__file__).parents[1] / "examples"
DEVICES = EXAMPLES / "crowd_devices.csv"


@pytest.fixture
def crowd(cli):
    def call(*arguments):
        status, out, error = cli("crowd", *arguments)
        assert (status, error) == (0, "")
        return json.loads(out) if "--json" in arguments else out

    return call


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"device": ["=1+1", "007", "dear"] * 30, "area": rng.normal(900, 300, 90), "age": rng.random(90)}
    )
    return table.assign(label=table.area / 100 - 4 * table.age + rng.normal(size=90))


def test_rounds_and_threshold(crowd, tmp_path):
    assert crowd("rounds", 0.1, 0.5, "--constant", 1, "--json")["rounds"] == [8, 14]
    assert crowd("rounds", 0.5, 0.75, "--pilot-rounds", 40, "--pilot-theta", 0.5, "--json")["rounds"] == [
        40,
        80,
    ]
    assert crowd("threshold", "--json")["theta"] == pytest.approx(0.534242470)
    (tmp_path / "measured.csv").write_text("Device;Theta\na;0,2\nb;0,3\nc;0,9\n")
    out = crowd("threshold", tmp_path / "measured.csv", "--plot", tmp_path / "utility.svg")
    assert "Ask for θ ≤ 0.3.\n2 of 3 devices" in out
    assert "<svg" in (tmp_path / "utility.svg").read_text()


def test_a_plan_in_words_in_json_and_on_disk(crowd, cli, tmp_path):
    command = "plan", DEVICES, "--threshold", 0.5, "--min-devices", 5, "--budget", 12, "--beta", 500
    files = "--out", tmp_path / "plan.csv", "--plot", tmp_path / "rate.png"
    planned, words = crowd(*command, "--json"), crowd(*command, *files)
    assert f"Offer the rate {planned['quoted_rate']}:" in words
    assert planned["total_cost"] == pytest.approx(12)
    assert list(planned["options"]) == [
        "Best within budget",
        "Server's best",
        "Lowest for 5",
        "Lowest for 10",
    ]
    saved = pd.read_csv(tmp_path / "plan.csv")
    pd.testing.assert_frame_equal(saved, pd.DataFrame(planned["devices"]), rtol=1e-12)
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")
    assert "already exists" in cli("crowd", *command, *files)[2]
    assert crowd(*command, *files, "--overwrite") == words


def test_the_example_recruits_a_federation_and_the_worth_of_theta_alone_one_device(crowd):
    assert crowd("plan", DEVICES, "--json")["admitted"] == 5
    alone = crowd("plan", DEVICES, "--worth", "theta", "--json")
    assert alone["admitted"] == 1
    assert alone["server_utility"] + alone["total_cost"] == pytest.approx(
        10 * (1 - 10 ** (-3 * (1 - alone["worst_theta"])))
    )


@pytest.mark.parametrize("command", [("plan", DEVICES), ("threshold",)])
def test_rounds_are_given_only_with_a_constant(crowd, command):
    assert "round" not in crowd(*command).lower()
    assert crowd(*command, "--json")["rounds"] is None
    assert " rounds" in crowd(*command, "--constant", 12)


def test_a_training_measures_the_constant_that_gives_its_rounds(crowd, rows, tmp_path):
    rows.to_csv(tmp_path / "rows.csv", index=False)
    command = "train", tmp_path / "rows.csv", "--theta", 0.3, "--tolerance", 1e-4
    fit = crowd(*command, "--json")
    planned = crowd("rounds", 0.3, "--epsilon", 1e-4, "--constant", fit["constant"], "--json")
    assert planned["rounds"] == [len(fit["rounds"])]
    assert f"--constant {fit['constant']:.4g}" in crowd(*command)
    assert crowd(*command, "--max-rounds", 1, "--json")["constant"] is None


def test_training_follows_a_saved_plan(crowd, rows, tmp_path):
    market, plan, table = (tmp_path / name for name in ("market.csv", "plan.csv", "rows.csv"))
    market.write_text("device,time,cost,weight\n=1+1,0.4,1,0.3\n007,0.5,1,0.3\ndear,1,50,0.3\n")
    rows.to_csv(table, index=False)
    crowd("plan", market, "--rate", 3, "--out", plan)
    assert [row[0] for row in csv.reader(plan.read_text().splitlines())] == ["device", "'=1+1", "007", "dear"]
    fit = crowd("train", table, "--plan", plan, "--tolerance", 1e-12, "--json")
    kept = rows[rows.device != "dear"]
    central = make_pipeline(StandardScaler(), Ridge(0.01 * len(kept))).fit(kept[["area", "age"]], kept.label)
    assert sorted(fit["devices"]) == ["007", "=1+1"]
    outputs = kept[["area", "age"]] @ pd.Series(fit["weights"]) + fit["intercept"]
    assert outputs.to_numpy() == pytest.approx(central.predict(kept[["area", "age"]]), abs=1e-4)


def test_an_svm_takes_named_classes(crowd, cli, rows, tmp_path):
    rows.assign(label=np.where(rows.label > 7, "yes", "no")).to_csv(tmp_path / "named.csv", index=False)
    assert "A positive output means 'yes'" in crowd("train", tmp_path / "named.csv", "--loss", "svm")
    rows.to_csv(tmp_path / "numbers.csv", index=False)
    assert "row 4, column 'label'" in cli("crowd", "train", tmp_path / "numbers.csv", "--loss", "svm")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["threshold", "--devices", 2, "--zeta", -1], "Nobody would join"),
        (["threshold", "--plot", "utility.txt"], "must end in one of"),
        (["rounds", 1], "below 1"),
        (["rounds", 0.5], "Rounds depend on the task"),
        (["rounds", 0.5, "--pilot-rounds", 9], "takes both"),
        (["threshold", "--pilot-theta", 0.5, "--constant", 2], "Give them or --constant"),
        (["plan", DEVICES, "--worth", "gold"], "Choose from: data, theta"),
        (["plan", DEVICES, "--point-worth", 5], "need --pilot"),
        (["plan", DEVICES, "--pilot", DEVICES], "Say with --point-worth"),
        (["plan", DEVICES, "--pilot", DEVICES, "--point-worth", 5], "is not a fedworth result"),
        (["plan", DEVICES, "--rate", 0], "Nobody would join"),
        (["plan", DEVICES, "--out", DEVICES], "is the table of devices"),
        (["plan", DEVICES, "--out", "plan.xlsx"], "must end in .csv"),
        (["train", DEVICES], "no column 'label'"),
    ],
)
def test_refusals_take_one_line(cli, arguments, message):
    status, out, error = cli("crowd", *arguments)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error


def test_heavy_libraries_load_only_when_used():
    script = """
import sys, fedworth.cli
assert "numpy" not in sys.modules
fedworth.crowd.plan(fedworth.crowd.Market(1, 1, 0.5))
assert not {"torch", "numba", "matplotlib", "pandas", "scipy"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_example_pays_nothing_for_random_labels():
    example = runpy.run_path(str(EXAMPLES / "crowd_offer_and_worth.py"))
    assert example["earned"]["laptop-1"] < 0.1 * example["offered"]["laptop-1"]


def test_the_papers_experiment(tmp_path):
    findings = reproduce(load_data("digits"), tmp_path, quick=True, seed=0)
    assert all(any(reading.name in line for line in findings) for reading in READINGS)
    runs = pd.read_csv(tmp_path / "crowd-rounds.csv").set_index(["group", "reading", "seed"])
    assert runs.devices["incentive"].equals(runs.devices["random"])
    assert runs.final_accuracy.max() > 0.8
    assert (tmp_path / "crowd-accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_training_rows_join_look_alike_names_and_refuse_a_total(crowd, cli, rows, tmp_path):
    path = tmp_path / "rows.csv"
    rows.assign(device=["caf\xe9", "cafe\u0301"] * 45).to_csv(path, index=False)
    assert crowd("train", path, "--json")["devices"] == ["caf\xe9"]
    path.write_bytes(path.read_bytes() + b"Total,81000,45,630\n")
    assert "row 92, column 'device': 'Total' sums up the table" in cli("crowd", "train", path)[2]


def test_a_terminal_without_greek_letters_gets_the_answer(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    printed = subprocess.run([sys.executable, "-m", "fedworth", "crowd", "threshold"], capture_output=True)
    assert b"0.534242" in printed.stdout
