"""NVFlare's real simulator, and the examples as they stand."""

import copy
import re
import runpy
import shutil
import sys
from decimal import Decimal
from functools import cache
from importlib.util import find_spec
from itertools import permutations
from types import SimpleNamespace

import joblib
import pytest
import torch
from sklearn.datasets import load_digits

import fedworth
from fedworth import Run
from fedworth.aggregation.check import averaged_keys, check_aggregates
from fedworth.integrations.pickles import load_torch
from fedworth.run.servers import FedAdam, Other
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
    return joblib.load(folder / "final") if kind == "sklearn" else load_torch(folder / "final")["model"]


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


@pytest.fixture
def federate(monkeypatch):
    """The stateful clients' training in a plain loop, with everything about them fresh."""
    task = runpy.run_path(str(EXAMPLES / "nvflare" / "task.py"))
    monkeypatch.setitem(sys.modules, "task", SimpleNamespace(**task))

    def federate(numbers, scaffold=False):
        stateful = runpy.run_path(str(HERE / "nvflare" / "stateful.py"))
        members, model = [stateful["Member"](number) for number in numbers], task["Perceptron"]().state_dict()
        variates = {key: torch.zeros_like(tensor) for key, tensor in model.items()} if scaffold else None
        rows = {place: len(member.labels) for place, member in enumerate(members)}
        for _ in range(3):
            models, changes = zip(*(member.train(model, variates) for member in members), strict=True)
            model = mean(dict(enumerate(models)), rows)
            for key in variates or ():
                change = sum(rows[place] * changes[place][key] for place in rows) / sum(rows.values())
                variates[key] = variates[key] + torch.as_tensor(change)
        return model

    federate.model, federate.test = task["Perceptron"](), task["test_set"]()
    return federate


def assert_close(model, expected):
    torch.testing.assert_close(dict(model), dict(expected), rtol=0, atol=1e-4, check_dtype=False)


def misplaced(result, federate, **options):
    """The part of a pot that goes to other sites than it would by retraining every coalition."""
    inputs, labels = federate.test

    @cache
    def accuracy(members):
        if not members:
            return result.nobody
        federate.model.load_state_dict(federate(sorted(members), **options))
        return (federate.model(inputs).argmax(1) == labels).double().mean().item()

    values = torch.zeros(3)
    for order in permutations(range(3)):
        for place, member in enumerate(order):
            values[member] += accuracy(frozenset(order[: place + 1])) - accuracy(frozenset(order[:place]))
    paid = torch.tensor([float(amount) for amount in fedworth.pay(result, "100.00").amounts.values()])
    return (paid / 100 - values.clamp(0) / values.clamp(0).sum()).abs().sum() / 2


@nvflare
@pytest.mark.frameworks
def test_nvflare_with_scaffold(tmp_path, federate):
    final, run = simulate("scaffold", tmp_path), Run(tmp_path / "run")
    assert_close(final, federate(range(3), scaffold=True))
    for member in range(3):
        assert_close(run.solo_model(f"site-{member + 1}"), federate([member], scaffold=True))
    result = fedworth.value(run, federate.model, federate.test)
    assert (run.server, result.game) == (Other(), "blend")
    assert misplaced(result, federate, scaffold=True) < 0.05  # blend is 3.6% off here


@nvflare
@pytest.mark.frameworks
def test_nvflare_with_no_central_test_set(tmp_path, federate):
    """The second site's script dies in its last solo round, and the third's has a process of its own."""
    final, run = simulate("sites", tmp_path), Run(tmp_path / "run")
    assert_close(final, federate(range(3)))
    assert [run.solos[site][-1].rounds for site in run.clients] == [3, 2, 3]
    assert_close(run.solo_model("site-3"), federate([2]))
    result = fedworth.Result.load(tmp_path / "result.json")
    central = fedworth.value(run, federate.model, federate.test, baseline="initial")
    assert (result.everyone, result.test_rows) == (pytest.approx(central.everyone), central.test_rows)
    assert result.alone == pytest.approx(central.alone)
    assert result.values == pytest.approx(central.values, abs=0.02)
    assert misplaced(result, federate) < 0.03


@nvflare
@pytest.mark.frameworks
def test_nvflare_with_scikit_learn(tmp_path):
    final, run = simulate("sklearn", tmp_path), Run(tmp_path / "run")
    assert_close(run.latest(), {key: torch.as_tensor(array) for key, array in final.items()})
    inputs, labels = (part[3::4] for part in load_digits(return_X_y=True))
    result = fedworth.value(run, lambda w, x: x @ w["coef"].T + w["intercept"], (inputs / 16, labels))
    assert min(result.alone["site-1"], result.alone["site-2"]) > 0.8 > 0.3 > result.alone["site-3"]
    amounts = fedworth.pay(result, "100.00").amounts
    assert sum(amounts.values()) == 100
    assert amounts["site-3"] < 3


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
