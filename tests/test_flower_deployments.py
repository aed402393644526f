"""A real SuperLink with three SuperNodes."""

import re
import runpy
import shutil
from importlib.util import find_spec

import pytest
import torch

from fedworth import Run
from fedworth.aggregation.check import check_aggregates
from fedworth.run.servers import FedYogi
from tests.deployments import EXAMPLES, HERE, run_script
from tests.test_deployments import assert_pays_for_good_labels, assert_same_values, by_hand

pytestmark = [pytest.mark.frameworks, pytest.mark.skipif(not find_spec("flwr"), reason="needs Flower")]


def test_flower(tmp_path):
    shutil.copytree(EXAMPLES / "flower", tmp_path / "app")
    for name in ("client_app.py", "server_app.py"):
        shutil.copy(HERE / "flower" / name, tmp_path / "app" / "digits_app")
    output = run_script(HERE / "flower" / "drive.py", folder=tmp_path, path=[EXAMPLES / "flower"])
    assert (tmp_path / "legacy").exists(), output[-6000:]

    run, task = Run(tmp_path / "run"), runpy.run_path(EXAMPLES / "flower" / "digits_app" / "task.py")
    for final in (torch.load(tmp_path / "with.pt"), run.latest()):
        torch.testing.assert_close(final, torch.load(tmp_path / "without.pt"), rtol=0, atol=0)
    assert len(set(re.findall(r"node (\d+) is 'carol'", output))) == 3  # a new id at each return
    assert all(round_.authenticated == {"alice"} for round_ in run.rounds)
    model = task["make_model"]()
    expected = by_hand(tmp_path / "by-hand", model, task["train"], ["alice", "bob", "carol"])
    assert_same_values(run, expected, model, task["test_set"]())

    legacy = Run(tmp_path / "legacy")
    assert (legacy.server, legacy.clients, legacy.incomplete) == (FedYogi(), run.clients, None)
    assert [round_.authenticated for round_ in legacy.rounds] == [{"alice"}] * 2
    check_aggregates(legacy, list(model.state_dict()))


def test_the_example_ends_in_payouts(tmp_path):
    assert_pays_for_good_labels(run_script(EXAMPLES / "flower" / "deploy.py", folder=tmp_path))
