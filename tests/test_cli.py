import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

from tests import federations

OWN = ["--model", "tests.federations:perceptron", "--test", "tests.test_cli:held_out"]


def held_out():
    print("loading")
    return federations.TEST


def test_simulate_inspect_value_pay(cli, tmp_path):
    run, result = tmp_path / "run", tmp_path / "result.json"
    assert (
        cli("simulate", run, "--data", "digits", "--clients", 3, "--rounds", 2, "--epochs", 2, "--rate", 0.2)[
            0
        ]
        == 0
    )
    inspected = json.loads(cli("inspect", run, "--json")[1])
    assert (inspected["rounds"], inspected["fedavg"]) == (2, True)
    valued = json.loads(cli("value", run, "--out", result, "--json")[1])
    assert (valued["evaluator"], valued["run"]) == ("perceptron", inspected["fingerprint"])
    amounts = json.loads(cli("pay", result, "--pot", "999.99", "--json")[1])["amounts"]
    assert sum(map(Decimal, amounts.values())) == Decimal("999.99")
    assert amounts["client-2"] in cli("pay", result, "--pot", "999.99")[1]
    assert "already exists" in cli("value", run, "--out", result)[2]
    assert "already holds a run" in cli("simulate", run, "--data", "digits")[2]


def test_the_demo_pays_the_free_rider_nothing_and_the_noisy_member_less(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    amounts = {
        name: Decimal(amount) for name, amount in json.loads(cli("demo", "--json")[1])["amounts"].items()
    }
    assert amounts["free-rider"] == 0 < amounts["noisy"] < amounts["north"] < amounts["specialist"]
    # A second demo leaves the first one's report alone.
    assert cli("demo")[1].endswith(f"{tmp_path.resolve() / 'fedworth-demo-2/report.html'}\n")
    assert cli("verify", "fedworth-demo/result.json", "fedworth-demo/statements")[0] == 0


def test_a_test_set_in_a_file_serves_policy_value_and_verify(cli, run, tmp_path):
    np.savez(tmp_path / "test.npz", x=federations.TEST[0], outcome=federations.TEST[1])
    policy, saved = tmp_path / "policy.toml", tmp_path / "result.json"
    test = ["--test", tmp_path / "test.npz", "--label", "outcome"]
    assert cli("policy", policy, *test)[0] == 0
    assert cli("value", run, *OWN, "--policy", policy, "--out", saved)[0] == 0
    assert "was rescored" in cli("verify", saved, "--run", run, *OWN[:2], *test)[1]


def test_a_metric_comes_from_a_file(cli, run, tmp_path):
    (tmp_path / "own.py").write_text(
        "def misses(outputs, labels):\n    return (outputs.argmax(1) != labels).double().mean()\n"
        "misses.higher_is_better = False\n"
    )
    saved, metric = tmp_path / "result.json", ["--metric", f"{tmp_path / 'own.py'}:misses"]
    own = json.loads(cli("value", run, *OWN, *metric, "--out", saved, "--json")[1])
    assert own["values"] == pytest.approx(json.loads(cli("value", run, *OWN, "--json")[1])["values"])
    assert "Give it with --metric" in cli("verify", saved, "--run", run, *OWN)[2]
    assert json.loads(cli("verify", saved, "--run", run, *OWN, *metric, "--json")[1])["rescored"]


def test_an_incomplete_run_is_valued_only_when_asked_and_says_so(cli, run):
    (run / "incomplete.txt").write_text("the disk was full")
    assert "--allow-incomplete" in cli("value", run, *OWN)[2]
    assert "recording failed after round 4" in cli("value", run, *OWN, "--allow-incomplete")[1]


def test_a_model_comes_from_a_module_or_a_file(cli, run):
    from_module = json.loads(cli("value", run, *OWN, "--json")[1])
    from_file = json.loads(
        cli("value", run, *OWN, "--model", f"{federations.__file__}:perceptron", "--json")[1]
    )
    assert from_module["values"] == from_file["values"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["value", "{run}"], "needs your model and test set"),
        (["value", "{run}", "--model", "missing.py:make"], "no file missing.py"),
        (["value", "{run}", "--model", "tests.federations:absent"], "no attribute 'absent'"),
        (["inspect", "{run}/nothing"], "no run at"),
        (["pay", "{run}", "--pot", "5"], "Pay from a result"),
        (["pay", "{run}/manifest.json", "--pot", "5"], "not a fedworth result"),
        (["value", "{run}", "--policy", "{run}/none.toml"], "Cannot read the policy"),
        (["value", "{run}", "--metric", "tests.federations:FEATURES"], "not a function"),
        (["policy", "{run}/manifest.json", "--check"], "Cannot read the policy"),
        (["verify", "{run}/manifest.json"], "not a fedworth result"),
        (["simulate", "{run}2", "--data", "digits", "--split", "odd"], "no split 'odd'"),
    ],
)
def test_a_refusal_is_one_line_and_status_1(cli, run, arguments, message):
    status, out, err = cli(*(argument.format(run=run) for argument in arguments))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_names_are_printed_as_text(cli, tmp_path):
    run = federations.train(federations.perceptron(), ["[red]x[/]", "医院", "\x1b[2Jz", ":smile:"]).record(
        tmp_path / "r"
    )
    for out in (cli("inspect", run)[1], cli("value", run, *OWN)[1]):
        assert all(name in out for name in ["[red]x[/]", "医院", "\\x1b[2Jz", ":smile:"])
        assert "\x1b" not in out


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "fedworth", "value", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--game" in done.stdout
    assert not imported & {"torch", "numpy"}
