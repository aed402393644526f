"""Format version 2: solo runs, and runs that cannot be replayed."""

import hashlib
import json

import pytest
import torch

from fedworth import FedworthError, Recorder, Run
from fedworth.aggregation.check import check_aggregates, unchecked_rounds
from fedworth.run import Solo
from fedworth.run.servers import FedAvgM


def model(number, **more):
    return {"w": torch.full((2,), float(number)), **more}


def version(path):
    return json.loads((path / "manifest.json").read_text())["format_version"]


def add_round(recorder, *clients):
    recorder.add_round({c: model(1) for c in clients}, dict.fromkeys(clients, 1), model(1))


@pytest.mark.parametrize(
    ("joined", "used", "weight", "count"),
    [(1, [2], 5, 2), (2, [2], 10, 2), (3, [2, 6], 15, 6), (6, [6], 30, 6), (7, [6], 30, 6)],
)
def test_a_client_is_matched_with_its_solo_model_after_as_many_rounds(tmp_path, joined, used, weight, count):
    with Recorder(tmp_path, model(0, count=torch.tensor(0), frozen=torch.tensor(0.3))) as recorder:
        recorder.add_solo("a", model(30, count=torch.tensor(6)), rounds=6)
        recorder.add_solo("a", model(10, count=torch.tensor(2)), rounds=2)
        add_round(recorder, "b")
        for _ in range(joined):
            add_round(recorder, "a", "b")
    run = Run(tmp_path)
    assert [solo.rounds for solo in run.solo_checkpoints("a")] == used
    expected = model(weight, count=torch.tensor(count), frozen=torch.tensor(0.3))
    torch.testing.assert_close(run.solo_model("a"), expected, rtol=0, atol=0)
    assert run.solo_checkpoints("b") == ()
    with pytest.raises(FedworthError, match="no solo run of 'b'"):
        run.solo_model("b")


def test_a_solo_run_is_late_once_its_client_has_taken_part(tmp_path):
    with Recorder(tmp_path, model(0)) as recorder:
        add_round(recorder, "early")
        for client in ("early", "joiner", "never"):
            recorder.add_solo(client, model(2), rounds=1)
        add_round(recorder, "early", "joiner")
    run = Run(tmp_path)
    on_time = (Solo(1, after_round=1, late=False),)
    assert run.solos == {"early": (Solo(1, after_round=1, late=True),), "joiner": on_time, "never": on_time}
    assert run.clients == ("early", "joiner")


def test_a_checkpoint_may_come_again_but_is_never_replaced(tmp_path):
    with Recorder(tmp_path, model(0)) as recorder:
        recorder.add_solo(7, model(2), rounds=1)
        add_round(recorder, 7)
    before = Run(tmp_path).fingerprint
    with Recorder(tmp_path, model(1), resume=True) as recorder:
        recorder.add_solo(7, model(2), rounds=1)
        with pytest.raises(FedworthError, match="already recorded"):
            recorder.add_solo(7, model(3), rounds=1)
        with pytest.raises(FedworthError, match="is '7' the same as 7"):
            recorder.add_solo("7", model(2), rounds=2)
        with pytest.raises(FedworthError, match="at least 1"):
            recorder.add_solo(7, model(2), rounds=0)
    assert Run(tmp_path).fingerprint == before


def test_solo_runs_are_under_the_fingerprint_in_any_order(tmp_path):
    for order in ("ab", "ba"):
        with Recorder(tmp_path / order, model(0)) as recorder:
            for client in order:
                recorder.add_solo(client, model(ord(client)), rounds=1)
    files = sorted((tmp_path / "ab").glob("*.safetensors"))
    lines = "".join(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)
    assert len(files) == 3
    assert {Run(tmp_path / order).fingerprint for order in ("ab", "ba")} == {
        hashlib.sha256(lines.encode()).hexdigest()
    }


def test_a_crash_loses_one_solo_model_and_an_old_manifest_is_noticed(tmp_path):
    manifests = []
    with Recorder(tmp_path, model(0)) as recorder:
        for rounds in (1, 2, 3):
            recorder.add_solo("a", model(rounds), rounds=rounds)
            manifests.append((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(manifests[0])
    with pytest.raises(FedworthError, match="2 solo models that its manifest lacks"):
        Run(tmp_path)
    (tmp_path / "manifest.json").write_text(manifests[1])
    Recorder(tmp_path, model(0), resume=True).close()
    assert len(Run(tmp_path).solos["a"]) == len(list(tmp_path.glob("solo-*"))) == 2


def test_a_run_is_version_1_until_it_needs_more(tmp_path):
    additions = {
        "solo": lambda recorder: recorder.add_solo("a", model(1), rounds=1),
        "hidden": lambda recorder: recorder.add_round(models=None, weights={"a": 1}, aggregate=model(1)),
    }
    for name, add in additions.items():
        with Recorder(tmp_path / name, model(0)) as recorder:
            add_round(recorder, "a")
            assert version(tmp_path / name) == 1
            assert b"has_models" not in (tmp_path / name / "round-00001.safetensors").read_bytes()
            add(recorder)
            add_round(recorder, "a")
        assert version(tmp_path / name) == 2
    assert Run(tmp_path / "solo").why_not_replayable is None
    hidden = Run(tmp_path / "hidden")
    assert hidden.why_not_replayable == "round 2 lacks the clients' models"
    assert [len(step.sent) for step in hidden.steps(["w"])] == [1, 0, 1]


def test_nothing_checks_the_rule_other(tmp_path):
    with Recorder(tmp_path, model(0), server="other") as recorder:
        recorder.add_round({"a": model(1)}, {"a": 1}, model(9))
    run = Run(tmp_path)
    check_aggregates(run, ["w"])
    assert (run.server.name, version(tmp_path)) == ("other", 2)
    assert run.why_not_replayable == "its server follows no known rule"


@pytest.mark.parametrize(
    ("server", "unchecked"), [("fedavg", [1]), (FedAvgM(rate=2), [1]), (FedAvgM(momentum=0.5), [1, 2])]
)
def test_the_rounds_around_a_hidden_one_are_checked_where_they_can_be(tmp_path, server, unchecked):
    with Recorder(tmp_path, model(0), server=server) as recorder:
        recorder.add_round(None, {"a": 1}, model(4))
        recorder.add_round({"a": model(4)}, {"a": 1}, model(6 if 2 in unchecked else 4))
        check_aggregates(Run(tmp_path), ["w"])
        recorder.add_round({"a": model(7)}, {"a": 1}, model(99), fresh_server=True)
    assert unchecked_rounds(Run(tmp_path)) == unchecked
    with pytest.raises(FedworthError, match="in round 3"):
        check_aggregates(Run(tmp_path), ["w"])


def test_inspect_names_late_missing_and_unused_solo_runs(tmp_path, cli):
    with Recorder(tmp_path, model(0)) as recorder:
        recorder.add_solo("prompt", model(2), rounds=1)
        add_round(recorder, "prompt", "slow", "silent")
        for client in ("prompt", "slow", "stranger"):  # the first one's is past what it is matched with
            recorder.add_solo(client, model(2), rounds=2)
    out = cli("inspect", tmp_path)[1]
    assert all(line in out for line in ("No solo run: silent.", "model: slow.", "no round: stranger."))
    summary = json.loads(cli("inspect", tmp_path, "--json")[1])
    assert (summary["late_solo"], summary["without_solo"]) == (["slow"], ["silent"])
