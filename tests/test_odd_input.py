"""Input that is rare, and must still end in the right figure or a refusal."""

import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest
import torch
from safetensors.torch import save_file

import fedworth
from fedworth import FedworthError, Policy, Recorder, Result, Run
from fedworth.aggregation.check import check_aggregates
from fedworth.estimators import Tmc
from fedworth.run import validation
from fedworth.run.servers import FedAvgM, ServerRule
from fedworth.run.tensor_files import TensorFile
from fedworth.verification.statements import Statement

ONE = {"w": torch.ones(2)}


def add_round(recorder, *clients, weight=1):
    recorder.add_round(dict.fromkeys(clients, ONE), dict.fromkeys(clients, weight), ONE)


@pytest.mark.parametrize(
    ("first", "second"),
    [("alice", "Alice"), (7, "7"), ("a b", " a  b"), ("Zo\u00eb", "Zoe\u0308"), ("bob", "\ufeffbob")],
)
def test_one_member_is_never_recorded_as_two(tmp_path, first, second):
    with Recorder(tmp_path, ONE) as recorder:
        with pytest.raises(FedworthError, match="the same as"):
            add_round(recorder, first, second)
        add_round(recorder, first)
    with Recorder(tmp_path, ONE, resume=True) as recorder, pytest.raises(FedworthError, match="the same as"):
        add_round(recorder, second)
    assert Run(tmp_path).clients == (first,)


def test_a_run_that_already_has_both_spellings_opens_and_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, Recorder(tmp_path, ONE) as recorder:
        patch.setattr("fedworth.clients.as_read", repr)
        add_round(recorder, 7, "7")
    with Recorder(tmp_path, ONE, resume=True) as recorder:
        add_round(recorder, 7, "7")
    assert Run(tmp_path).clients == ("7", 7)


def test_half_a_character_is_refused_wherever_it_is_a_name(tmp_path):
    with Recorder(tmp_path / "run", ONE) as recorder:
        for attempt in (
            lambda: add_round(recorder, "caf\udce9"),
            lambda: recorder.add_solo("caf\udce9", ONE, rounds=1),
            lambda: Recorder(tmp_path / "key", {"caf\udce9": torch.ones(1)}),
            lambda: Recorder(tmp_path / "column", ONE, columns=["caf\udce9"]),
            lambda: Policy(roster={"a": "caf\udce9"}),
        ):
            with pytest.raises(FedworthError, match="not valid text"):
                attempt()


def test_a_huge_weight_is_refused_and_a_stored_one_is_valued(tmp_path, monkeypatch):
    with Recorder(tmp_path, {"w": torch.zeros(2)}) as recorder:
        for weight in (1e308, 10**400):
            with pytest.raises(FedworthError, match=r"weight of client 'a'.*too large"):
                add_round(recorder, "a", weight=weight)
        monkeypatch.setattr(validation, "_MOST_WEIGHT", float("inf"))
        for _ in range(2):
            add_round(recorder, "a", weight=1e308)
    result = fedworth.value(tmp_path, evaluate=lambda weights: weights["w"].sum())
    assert (result.values, result.attendance[0].weight) == ({"a": 2}, 1e308)


def test_deeply_nested_json_is_refused(tmp_path):
    deep = "[" * 100_000
    (tmp_path / "manifest.json").write_text(deep)
    save_file(ONE, tmp_path / "w.safetensors", {"fedworth": deep})
    (tmp_path / "page.html").write_text(
        f'<meta name="fedworth-statement" content="1"><meta name="fedworth-member" content="{deep}">'
    )
    for read, name in [
        (Run, ""),
        (Result.load, "manifest.json"),
        (TensorFile, "w.safetensors"),
        (Statement.read, "page.html"),
    ]:
        with pytest.raises(FedworthError, match=r"recursion|Stack overflow"):
            read(tmp_path / name)


def test_a_subclass_of_a_rule_is_recorded_as_it_unless_it_computes_otherwise(tmp_path):
    class Ours(FedAvgM):
        name: str = "ours"
        momentum: float = 0.9

    class Doubled(FedAvgM):
        def move(self, state, count):
            return 2 * state[0]

    class Own(ServerRule):
        name: str = "own"
        remember, move = FedAvgM.remember, FedAvgM.move

    for resume in (False, True):
        Recorder(tmp_path / "run", ONE, server=Ours(), resume=resume).close()
    assert Run(tmp_path / "run").server == FedAvgM(momentum=0.9)
    for rule in (Doubled(), Own()):
        with pytest.raises(FedworthError, match='server="other"'):
            Recorder(tmp_path / "own", ONE, server=rule)


@pytest.mark.parametrize("first", [2.0, 4.0])  # what the first client's tensor holds: the mean, or the sum
def test_averaging_in_place_is_named(tmp_path, first):
    with Recorder(tmp_path, {"w": torch.zeros(2)}) as recorder:
        recorder.add_round({"a": {"w": ONE["w"] * first}, "b": ONE}, {"a": 1, "b": 1}, {"w": ONE["w"] * 2})
    with pytest.raises(FedworthError, match="in place and overwrote"):
        check_aggregates(Run(tmp_path), ["w"])


def test_compiling_needs_nowhere_to_write(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "from fedworth.jit import compiler\ntwice = compiler()(lambda x: 2 * x)"
    )
    blocked = tmp_path / "__pycache__"
    blocked.touch()  # a file stops even root from writing below it
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    command = [sys.executable, "-c", "import kernel; print(kernel.twice(21))"]
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | homes, text=True) == "42\n"


@pytest.mark.parametrize("estimator", ["tmc", "adjusted-tmc"])
def test_truncation_follows_the_gain_and_not_the_score(estimator):
    parts = [0.001, 0.002, 0.003]
    result = fedworth.shapley(lambda coalitions: 0.95 + coalitions @ parts, 3, estimator)
    assert list(result.values.values()) == pytest.approx(parts)
    assert fedworth.verify(result).coalitions == 8


def test_a_saved_result_keeps_the_papers_cut_off(tmp_path):
    assert not Tmc.as_printed().of_gain
    result = fedworth.shapley(
        lambda coalitions: 0.95 + coalitions @ [0.02, 0.002, 0.003], 3, Tmc(of_gain=False)
    )
    assert result.values[1] < 0.0015
    saved = json.loads(result.to_json())
    del saved["settings"]["of_gain"]  # as release 0.2 wrote it
    (tmp_path / "result.json").write_text(json.dumps(saved))
    assert fedworth.verify(tmp_path / "result.json").coalitions == result.evaluations


@pytest.mark.parametrize(
    ("terms", "smallest", "hash_in_0_2"),
    [
        ({"currency": "CLF"}, "3.3333", "89495ea12ff24414"),
        ({"currency": "UYW", "cap": "500.25"}, "3.3333", "3e16005cef2a6225"),
        ({"currency": "UYI", "floor": "1"}, "3", "a3456bd417baf73e"),
        ({"currency": "UYI", "decimals": 0}, "3", "fb7a68de0eed2929"),
        ({"currency": "CLF", "decimals": 2}, "3.33", "89495ea12ff24414"),  # as a saved result holds it
    ],
)
def test_a_currency_has_its_own_decimals_and_its_policy_keeps_its_hash(terms, smallest, hash_in_0_2):
    for policy in (Policy(**terms), Policy(**Policy(**terms).model_dump(mode="json"))):
        assert min(fedworth.pay(dict.fromkeys("abc", 1), "10", policy).amounts.values()) == Decimal(smallest)
        assert policy.sha256.startswith(hash_in_0_2)
