import hashlib
import json
import os
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import fedworth
from fedworth import FedworthError, Recorder, Run
from tests import federations


def state(fill):
    return {"w": torch.full((2, 3), float(fill))}


def add(recorder, fill):
    recorder.add_round({"a": state(fill - 1), "b": state(fill + 1)}, {"a": 1, "b": 1}, state(fill))


def test_a_run_holds_what_was_recorded(trained, run):
    opened = Run(run)
    assert opened.clients == tuple("abcd")
    assert [round_.weights for round_ in opened.rounds] == [weights for _, weights, _ in trained.rounds]
    torch.testing.assert_close(opened.initial(), trained.initial, rtol=0, atol=0)
    torch.testing.assert_close(opened.latest(), trained.rounds[-1][2], rtol=0, atol=0)


def test_the_fingerprint_is_the_hash_of_the_files_hashes(run):
    files = sorted(run.glob("*.safetensors"))
    listing = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)
    assert Run(run).fingerprint == hashlib.sha256(listing.encode()).hexdigest()


def test_the_order_of_clients_does_not_change_the_run(trained, run, tmp_path):
    with Recorder(tmp_path / "reversed", trained.initial) as recorder:
        for models, weights, aggregate in trained.rounds:
            recorder.add_round(dict(reversed(models.items())), weights, aggregate)
    assert Run(tmp_path / "reversed").fingerprint == Run(run).fingerprint


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_a_run_is_private(run):
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [run, *run.iterdir()])


def test_later_changes_to_a_state_dict_do_not_reach_the_run(tmp_path):
    sent = state(1)
    with Recorder(tmp_path / "run", state(0)) as recorder:
        recorder.add_round({"a": sent}, {"a": 1}, sent)
        sent["w"] += 5
    assert Run(tmp_path / "run").latest()["w"].eq(1).all()


def test_arrays_views_and_whole_number_names_are_accepted(tmp_path):
    with Recorder(tmp_path / "run", {"w": np.zeros((2, 3), np.float32)}) as recorder:
        models = {10: {"module.w": torch.ones(3, 2).T}, np.int64(2): {"w": np.ones((2, 3))[::-1]}}
        recorder.add_round(models, {10: np.int64(1), 2: torch.tensor(2.0)}, state(1))
    assert Run(tmp_path / "run").rounds[0].weights == {2: 2.0, 10: 1.0}


def test_nothing_is_overwritten(run, trained, tmp_path):
    with pytest.raises(FedworthError, match="already holds a run"):
        Recorder(run, trained.initial)
    (tmp_path / "initial.safetensors").write_text("mine")
    with pytest.raises(FedworthError, match="not empty"):
        Recorder(tmp_path, trained.initial, resume=True)
    assert (tmp_path / "initial.safetensors").read_text() == "mine"


def test_resuming_needs_the_last_aggregate(trained, run, tmp_path):
    path = federations.Trained(trained.model, trained.initial, trained.rounds[:2]).record(tmp_path / "halves")
    with pytest.raises(FedworthError, match="differs from the last aggregate"):
        Recorder(path, trained.initial, resume=True)
    with Recorder(path, trained.rounds[1][2], resume=True) as recorder:
        assert recorder.rounds == 2
        for round_ in trained.rounds[2:]:
            recorder.add_round(*round_)
    assert Run(path).fingerprint == Run(run).fingerprint


def test_one_recorder_at_a_time(tmp_path):
    with (
        Recorder(tmp_path / "run", state(0)) as first,
        pytest.raises(FedworthError, match="Another recorder"),
    ):
        Recorder(tmp_path / "run", state(0), resume=True)
    with pytest.raises(FedworthError, match="closed"):
        add(first, 1)


@pytest.mark.parametrize(
    ("sent", "weight", "message"),
    [
        (state("nan"), 1, "round 2, client 'bad' has non-finite .* 'w'"),
        (state("inf"), 1, "round 2, client 'bad' has non-finite .* 'w'"),
        ({"w": torch.ones(3, 2)}, 1, r"round 2, client 'bad' has the shape \[3, 2\] at 'w'"),
        ({"v": torch.ones(2, 3)}, 1, "round 2, client 'bad' has the key 'v'"),
        ({"w": "text"}, 1, "round 2, client 'bad' holds no tensor .* 'w'"),
        (torch.nn.ReLU(), 1, "round 2, client 'bad' must be a state dict"),
        (state(1), -1, "round 2, the weight of client 'bad'.*not negative"),
        (state(1), float("nan"), "round 2, the weight of client 'bad'.*finite"),
        (state(1), 0, "round 2, the weights .* sum to 0"),
    ],
)
def test_a_bad_round_is_refused_and_loses_nothing(tmp_path, sent, weight, message):
    with Recorder(tmp_path / "run", state(0)) as recorder:
        add(recorder, 1)
        with pytest.raises(FedworthError, match=message):
            recorder.add_round({"bad": sent}, {"bad": weight}, state(1))
        add(recorder, 2)
    assert len(Run(tmp_path / "run").rounds) == 2


def test_models_and_weights_must_name_the_same_clients(tmp_path):
    with (
        Recorder(tmp_path / "run", state(0)) as recorder,
        pytest.raises(FedworthError, match="'b' has a weight"),
    ):
        recorder.add_round({"a": state(1)}, {"a": 1, "b": 1}, state(1))


def test_uncopied_state_dicts_are_caught(tmp_path):
    model = federations.perceptron()
    with Recorder(tmp_path / "run", model.state_dict()) as recorder:
        model[0].bias.data += 1
        with pytest.raises(FedworthError, match="views of one model"):
            recorder.add_round({c: model.state_dict() for c in "ab"}, {"a": 1, "b": 1}, model.state_dict())


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def _edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("round-00002.safetensors", _truncate, "round-00002.safetensors was truncated or altered"),
        ("initial.safetensors", _flip_a_bit, "initial.safetensors was truncated or altered"),
        ("round-00004.safetensors", os.remove, "round-00004.safetensors is missing"),
        ("manifest.json", os.remove, "no manifest.json"),
        ("manifest.json", _truncate, "manifest.json is damaged"),
        ("manifest.json", _edit(format_version=99), "format version 99.*Upgrade"),
        ("manifest.json", _edit(rounds=2), "damaged"),
        ("manifest.json", _edit(rounds=0, sha256={"../x": "0" * 64}), "must list"),
        ("round-00009.safetensors", lambda path: path.touch(), "manifest stops at round 4"),
    ],
)
def test_damage_is_named(run, trained, name, damage, message):
    damage(run / name)
    with pytest.raises(FedworthError, match=message):
        fedworth.value(run, trained.model, federations.TEST)


def test_a_crash_at_any_write_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    real = os.fsync
    for crash_at in range(12):
        calls = iter(range(100))

        def fsync(descriptor, calls=calls, crash_at=crash_at):
            if next(calls) == crash_at:
                raise KeyboardInterrupt
            real(descriptor)

        path, finished = tmp_path / str(crash_at), 0
        monkeypatch.setattr(os, "fsync", fsync)
        try:
            with Recorder(path, state(0)) as recorder:
                for finished in range(3):
                    add(recorder, finished + 1)
        except KeyboardInterrupt:
            monkeypatch.setattr(os, "fsync", real)
        held = len(Run(path).rounds) if (path / "manifest.json").exists() else 0
        assert held in (finished, finished + 1)
        with Recorder(path, state(held), resume=True) as recorder:
            add(recorder, held + 1)
        assert Run(path).latest()["w"].eq(held + 1).all()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killing_the_process_loses_at_most_one_round(tmp_path):
    script = """
import sys, torch, fedworth
state = lambda fill: {"w": torch.full((200_000,), float(fill))}
with fedworth.Recorder(sys.argv[1], state(0)) as recorder:
    for number in range(1, 500):
        recorder.add_round({"a": state(number)}, {"a": 1}, state(number))
        print(number, flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "run"], stdout=subprocess.PIPE
    ) as process:
        first = process.stdout.readline()
        time.sleep(0.03)
        process.send_signal(signal.SIGKILL)
        reported = int((first + process.stdout.read()).split()[-1])
    run = Run(tmp_path / "run")
    assert len(run.rounds) in (reported, reported + 1)
    with Recorder(run.path, run.latest(), resume=True) as recorder:
        assert recorder.rounds == len(run.rounds)
