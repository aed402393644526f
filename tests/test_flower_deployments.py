"""A real SuperLink with SuperNodes."""

import re
import runpy
import shutil
from importlib.util import find_spec

import pytest
import torch

import fedworth
from fedworth import Result, Run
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


@pytest.fixture(scope="module")
def solo_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("solo")
    output = run_script(HERE / "flower" / "drive_solo.py", folder=folder, path=[EXAMPLES / "flower"])
    assert (folder / "secure").exists(), output[-6000:]
    return folder


@pytest.mark.parametrize(
    ("kind", "library", "game"),
    [
        ("torch", "torch", "replay"),
        ("private", "sklearn", "blend"),
        ("secure", "numpy", "blend"),
    ],
)
@pytest.mark.filterwarnings("ignore:lbfgs failed to converge")
def test_solo_runs_end_in_payouts(solo_runs, kind, library, game):
    run, task = Run(solo_runs / kind), runpy.run_path(HERE / "flower" / "solo_app" / "kinds" / "task.py")
    for member, name in enumerate(["alice", "bob"]):
        weight, _ = task[f"train_with_{library}"](task["INITIAL"], *task["rows"](member))
        assert run.solo_model(name)["weight"].numpy() == pytest.approx(weight)
        assert not run.solos[name][0].late
    assert run.rounds[0].has_models == (kind != "secure")

    def evaluate(weights):
        return sum(task["accuracy"]([weights["weight"], weights["bias"]], member) for member in (0, 1)) / 2

    result = fedworth.value(run, evaluate=evaluate)
    if kind == "torch":
        central, result = result, Result.load(solo_runs / "sites.json")
        assert (result.values, result.test_rows) == (pytest.approx(central.values), 400)
    paid = fedworth.pay(result, "100.00").amounts
    assert (result.game, sum(paid.values())) == (game, 100)
    assert paid["alice"] > paid["bob"]
