"""NVFlare's real simulator, and the examples as they stand."""

import copy
import re
import runpy
import shutil
from decimal import Decimal
from importlib.util import find_spec

import pytest
import torch

import fedworth
from fedworth import Run
from fedworth.aggregation.check import averaged_keys, check_aggregates
from fedworth.run.servers import FedAdam
from tests.deployments import EXAMPLES, HERE, run_script
from tests.federations import mean

nvflare = pytest.mark.skipif(not find_spec("nvflare"), reason="needs NVFlare")


def by_hand(path, model, train, names):
    """The deployments' training in a plain loop. The third client misses round 2."""
    model = copy.deepcopy(model)
    with fedworth.Recorder(path, model.state_dict()) as recorder:
        for present in (names, names[:2], names):
            models, weights = {}, {}
            for member, name in enumerate(present):
                local = copy.deepcopy(model)
                weights[name], models[name] = train(local, member), local.state_dict()
            model.load_state_dict(mean(models, weights))
            recorder.add_round(models, weights, model.state_dict())
    return Run(path)


def assert_same_values(run, expected, model, test):
    assert run.incomplete is None
    assert [round_.weights for round_ in run.rounds] == [round_.weights for round_ in expected.rounds]
    values = [fedworth.value(each, model, test).values for each in (run, expected)]
    # The order of a sum may move a test row or two across a boundary.
    assert values[0] == pytest.approx(values[1], abs=2 / len(test[1]))
    assert sum(values[0].values()) > 0.5


def simulate(kind, folder):
    folder.mkdir(exist_ok=True)
    for script in (*(HERE / "nvflare").glob("*.py"), EXAMPLES / "nvflare" / "task.py"):
        shutil.copy(script, folder)
    run_script(folder / "drive.py", kind, folder=folder)
    return torch.load(folder / "final.pt")["model"]


@pytest.fixture(scope="module")
def unrecorded(tmp_path_factory):
    return simulate("unrecorded", tmp_path_factory.mktemp("unrecorded"))


@nvflare
@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["models", "differences"])
def test_nvflare(tmp_path, unrecorded, kind):
    final, run = simulate(kind, tmp_path), Run(tmp_path / "run")
    torch.testing.assert_close(run.latest(), final, rtol=0, atol=0)
    # NVFlare sums the replies as they arrive, so no two of its runs agree to the last bit.
    torch.testing.assert_close(final, unrecorded, rtol=0, atol=1e-4)
    assert all(round_.authenticated == set() for round_ in run.rounds)
    task = runpy.run_path(EXAMPLES / "nvflare" / "task.py")
    model = task["Perceptron"]()
    expected = by_hand(tmp_path / "by-hand", model, task["train"], ["site-1", "site-2", "site-3"])
    assert_same_values(run, expected, model, task["test_set"]())


@nvflare
@pytest.mark.frameworks
def test_nvflare_with_a_server_optimiser(tmp_path):
    final, run = simulate("adam", tmp_path), Run(tmp_path / "run")
    torch.testing.assert_close(run.latest(), final, rtol=0, atol=0)
    assert run.server == FedAdam(rate=0.05, beta_2=0.999, tau=1e-8, correction="torch")
    assert [round_.weights for round_ in run.rounds] == [{"site-1": 600, "site-2": 900, "site-3": 300}] * 3
    check_aggregates(run, averaged_keys(run))


@pytest.mark.parametrize(
    "script",
    [
        "pytorch/train.py",
        pytest.param("nvflare/job.py", marks=[nvflare, pytest.mark.frameworks]),
    ],
)
def test_an_example_ends_in_payouts(tmp_path, script):
    assert_pays_for_good_labels(run_script(EXAMPLES / script, folder=tmp_path))


def assert_pays_for_good_labels(output):
    paid = [Decimal(amount) for amount in re.findall(r"paid ([0-9.]+)", output)]
    assert sum(paid) == 10_000, output[-6000:]
    assert paid[2] < paid[1]  # as many rows, but half of the labels are guesses
