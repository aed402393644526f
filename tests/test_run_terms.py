"""What a run holds besides tensors: its rule and policy, identities, and whether it is complete."""

import errno
import json
import os

import pytest

from fedworth import FedworthError, Recorder, Run
from fedworth.run.servers import FedAvgM
from tests.test_recorder import add, state


def test_the_policy_is_under_the_fingerprint_and_survives_a_resume(tmp_path):
    for name, policy in [("with", "AB" * 32), ("without", None)]:
        Recorder(tmp_path / name, state(0), policy=policy).close()
    assert Run(tmp_path / "with").fingerprint != Run(tmp_path / "without").fingerprint
    Recorder(tmp_path / "with", state(0), resume=True).close()
    assert (Run(tmp_path / "with").policy, Run(tmp_path / "without").policy) == ("ab" * 32, None)
    with pytest.raises(FedworthError, match="Cannot read the policy abc"):
        Recorder(tmp_path / "other", state(0), policy="abc")


@pytest.mark.parametrize("terms", [{"policy": "0" * 64}, {"server": FedAvgM(momentum=0.9)}])
def test_resuming_cannot_change_the_terms(tmp_path, terms):
    Recorder(tmp_path / "run", state(0)).close()
    with pytest.raises(FedworthError, match=f"Cannot resume .* with the {next(iter(terms))}"):
        Recorder(tmp_path / "run", state(0), resume=True, **terms)


def test_an_incomplete_run_is_refused_until_training_restarts_from_its_last_round(tmp_path, cli):
    with Recorder(tmp_path / "run", state(0)) as recorder:
        add(recorder, 1)
        recorder.mark_incomplete("The disk\nis full.")
        recorder.mark_incomplete("A later reason.")
        with pytest.raises(FedworthError, match="past a gap"):
            add(recorder, 3)
    with pytest.raises(FedworthError, match=r"after round 1 \(The disk is full\).*--allow-incomplete"):
        Run(tmp_path / "run").check_complete()
    status, out, _ = cli("inspect", tmp_path / "run", "--json")
    assert (status, json.loads(out)["incomplete"]) == (1, "The disk is full.")

    with Recorder(tmp_path / "run", state(1), resume=True) as recorder:
        assert Run(tmp_path / "run").incomplete
        add(recorder, 2)
    assert Run(tmp_path / "run").incomplete is None


def test_the_mark_needs_no_write(tmp_path, monkeypatch):
    real = os.open

    def full(path, flags, *rest):
        if flags & os.O_WRONLY:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, flags, *rest)

    with Recorder(tmp_path / "run", state(0)) as recorder:
        monkeypatch.setattr(os, "open", full)
        recorder.mark_incomplete("Full.")
    assert Run(tmp_path / "run").incomplete == "the reason could not be written down"


def test_inspect_shows_who_was_authenticated(tmp_path, cli):
    with Recorder(tmp_path / "run", state(0)) as recorder:
        for clients, proven in [("abc", ["a", "b"]), ("abc", ["a"]), ("d", None)]:
            models = {client: state(0) for client in clients}
            recorder.add_round(models, dict.fromkeys(clients, 1), state(0), authenticated=proven)
    assert [round_.authenticated for round_ in Run(tmp_path / "run").rounds] == [{"a", "b"}, {"a"}, None]
    shown = json.loads(cli("inspect", tmp_path / "run", "--json")[1])["authenticated"]
    assert shown == {"a": "yes", "b": "at times", "c": "no", "d": "unknown"}
    assert "at times" in cli("inspect", tmp_path / "run")[1]
