"""Flower's own strategies, run in this process against a grid that answers at once."""

import copy
import errno
import inspect
import os
import pickle
import re
import subprocess
import sys
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.deployments import QUIET

os.environ.update(QUIET)
pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.proto.node_pb2 import NodeInfo
from flwr.server import SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current
from flwr.supercore.task_identity import TaskIdentity

from fedworth import FedworthError, Run
from fedworth.aggregation.check import check_aggregates
from fedworth.integrations.flower import declare_name, mods, record

INITIAL = {"w": np.linspace(-1, 1, 600, dtype=np.float32), "count": np.array(0)}


@pytest.fixture(autouse=True)
def _identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def trained(arrays, node, number):
    """A third of the numbers never move, so an adaptive server sees only rounding there."""
    noise = np.random.default_rng([node, number]).normal(0, 0.01, 600) * (np.arange(600) % 3 > 0)
    return {"w": (arrays["w"] + noise).astype(np.float32), "count": np.array(int(number))}


class Mailbox:
    """The half of a grid that carries messages. `answer` gives the replies that will ever come."""

    def push_messages(self, messages):
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        for message in messages:
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex
        self.replies = list(self.answer(messages))
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, _):
        replies, self.replies = self.replies, None
        assert replies is not None, "It waits for a reply that will never come."
        return replies


class Grid(Mailbox):
    def __init__(self, names=("a", "b", "c"), registered=(), silent=(), train=trained):
        self.names, self.registered = dict(enumerate(names, 1)), dict(registered)
        self.silent, self.train = silent, train

    def get_node_ids(self):
        return list(self.names)

    def get_nodes(self):
        return [NodeInfo(node_id=n, name=self.registered.get(n), public_key=bytes([n])) for n in self.names]

    def answer(self, messages):
        for message in messages:
            name = self.names[message.metadata.dst_node_id]
            yield declare_name(
                message, SimpleNamespace(node_config={"name": name} if name else {}), self.reply
            )

    def reply(self, message, _):
        node, number = message.metadata.dst_node_id, message.content["config"]["server-round"]
        if number in self.silent:
            return Message(Error(0, "offline"), reply_to=message)
        state = self.train({k: a.numpy() for k, a in message.content["arrays"].items()}, node, number)
        metrics = MetricRecord({"num-examples": 10 + node, "other": 7 * node})
        return Message(RecordDict({"arrays": as_record(state), "metrics": metrics}), reply_to=message)


def as_record(state):
    return ArrayRecord({key: Array(np.asarray(array)) for key, array in state.items()})


def start(strategy, grid=None, initial=INITIAL, rounds=5):
    strategy.configure_evaluate = lambda *_: []
    return strategy.start(grid or Grid(), as_record(initial), rounds).arrays["w"].numpy()


def fit(strategy, rounds=5, silent=(), secure=False):
    """What flwr.server.Server does."""
    manager, parameters = SimpleClientManager(), ndarrays_to_parameters(list(INITIAL.values()))
    for node in (1, 2, 3):
        manager.register(SimpleNamespace(cid=str(node)))
    for number in range(1, rounds + 1):
        results = []
        for proxy, ins in sorted(strategy.configure_fit(number, parameters, manager), key=lambda p: p[0].cid):
            state = trained({"w": parameters_to_ndarrays(ins.parameters)[0]}, int(proxy.cid), number)
            sent = (
                results[0][1].parameters if secure and results else ndarrays_to_parameters([*state.values()])
            )
            results.append((proxy, FitRes(Status(Code.OK, ""), sent, 10 + int(proxy.cid), {})))
        parameters = strategy.aggregate_fit(number, [] if number in silent else results, [])[0] or parameters
    return parameters_to_ndarrays(parameters)[0]


STRATEGIES = [
    ("FedAvg", {}, "fedavg"),
    ("FedProx", {"proximal_mu": 0.1}, "fedavg"),
    ("FedAvgM", {"server_momentum": 0.9, "server_learning_rate": 0.5}, "fedavgm"),
    ("FedAdam", {"eta": 0.02}, "fedadam"),
    ("FedYogi", {"beta_1": 0.5}, "fedyogi"),
    ("FedAdagrad", {}, "fedadagrad"),
]


@pytest.mark.parametrize("api", [current, legacy], ids=["messages", "legacy"])
@pytest.mark.parametrize(("name", "settings", "rule"), STRATEGIES)
def test_training_is_unchanged_and_follows_the_recorded_rule(tmp_path, api, name, settings, rule):
    def final(wrap):
        if api is current:
            return start(wrap(getattr(api, name)(**settings)), Grid(silent={3}), rounds=20)
        parameters = ndarrays_to_parameters(list(INITIAL.values()))
        return fit(wrap(getattr(api, name)(initial_parameters=parameters, **settings)), 20, silent={3})

    recorded = final(lambda strategy: record(strategy, tmp_path / "run", keys=INITIAL))
    run = Run(tmp_path / "run")
    assert np.array_equal(recorded, final(lambda strategy: strategy))
    assert np.array_equal(recorded, run.latest()["w"])
    assert (run.server.name, run.incomplete, len(run.rounds)) == (rule, None, 20)
    assert (list(run.rounds[1].weights.values()), run.rounds[2].weights) == ([11, 12, 13], {})
    check_aggregates(run, ["w"])


def test_the_weight_is_the_metric_that_the_strategy_uses(tmp_path):
    start(record(current.FedAvg(weighted_by_key="other"), tmp_path / "run", policy="a" * 64), rounds=1)
    run = Run(tmp_path / "run")
    assert (run.rounds[0].weights, run.policy) == ({"a": 7, "b": 14, "c": 21}, "a" * 64)


def test_a_strategy_may_be_annotated_with_names_that_only_a_type_checker_imports(tmp_path):
    class Annotated(current.FedAvg):
        def aggregate_train(self, server_round: int, replies: Iterable[Message]):  # noqa: F821
            return super().aggregate_train(server_round, replies)

    assert np.array_equal(start(record(Annotated(), tmp_path / "run")), Run(tmp_path / "run").latest()["w"])


@pytest.mark.parametrize("restore", [False, True])
def test_a_restarted_server_resumes_with_or_without_its_momentum(tmp_path, restore):
    first = record(current.FedAdam(), tmp_path / "run")
    start(first)
    second = current.FedAdam()
    if restore:
        second.m_t, second.v_t = first.m_t, first.v_t
    with pytest.raises(FedworthError, match="already holds a run"):
        record(current.FedAdam(), tmp_path / "run")
    with pytest.raises(FedworthError, match="differs from the last aggregate"):
        start(record(current.FedAdam(), tmp_path / "run", resume=True))
    latest = {key: tensor.float() for key, tensor in Run(tmp_path / "run").latest().items()}
    start(record(second, tmp_path / "run", resume=True), initial=latest)
    run = Run(tmp_path / "run")
    assert (len(run.rounds), run.rounds[5].fresh_server, run.incomplete) == (10, not restore, None)
    check_aggregates(run, ["w"])


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (current.Krum(), "robust rule"),
        (current.FedMedian(), "robust rule"),
        (type("Mine", (current.FedTrimmedAvg,), {})(), "robust rule"),
        (current.QFedAvg(client_learning_rate=0.1), "losses"),
        (current.DifferentialPrivacyServerSideFixedClipping(current.FedAvg(), 1, 1, 3), "clipping and noise"),
        (
            legacy.DifferentialPrivacyClientSideAdaptiveClipping(legacy.FedAvg(), 0.01, 30),
            "clipping and noise",
        ),
        (legacy.Bulyan(), "robust rule"),
        (legacy.FedAvg(), "keys=model.state_dict"),
        (current.FedAvg, "Expected a Flower strategy"),
    ],
)
def test_what_cannot_be_valued_is_refused_when_wrapped(tmp_path, strategy, reason):
    with pytest.raises(FedworthError, match=reason):
        record(strategy, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_rule_of_the_users_own_is_reported_in_its_first_round(tmp_path, caplog):
    class Halving(current.FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:  # in place, as Flower's privacy wrappers do
                reply.content["arrays"]["w"] = Array(reply.content["arrays"]["w"].numpy() / 2)
            return super().aggregate_train(server_round, replies)

    start(record(Halving(), tmp_path / "run"), rounds=1)
    assert "VALUING WILL BE REFUSED" in caplog.text
    assert np.array_equal(next(Run(tmp_path / "run").steps(["w"])).sent[0], trained(INITIAL, 1, 1)["w"])


def test_secure_aggregation_is_not_mistaken_for_equal_work(tmp_path):
    fit(record(legacy.FedAvg(), tmp_path / "run", keys=INITIAL), secure=True)
    assert "secure aggregation" in Run(tmp_path / "run").incomplete


def test_a_privacy_wrapper_around_the_recorded_strategy_is_refused_before_training(tmp_path):
    inner = record(current.FedAvg(), tmp_path / "run", solo=True)
    with pytest.raises(FedworthError, match="Record the outermost"):
        start(current.DifferentialPrivacyServerSideFixedClipping(inner, 1, 1, 3), Grid(train=None))
    assert not (tmp_path / "run").exists()


def test_a_model_changed_outside_the_recorded_strategy_ends_the_recording(tmp_path):
    def halve(_, arrays):
        arrays["w"] = Array(arrays["w"].numpy() / 2)

    strategy = record(current.FedAvg(fraction_evaluate=0), tmp_path / "run")
    strategy.start(Grid(), as_record(INITIAL), 2, evaluate_fn=halve)
    assert "differs from the last aggregate" in Run(tmp_path / "run").incomplete


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda strategy: pickle.loads(pickle.dumps(strategy))])
def test_a_copy_of_a_recorded_strategy_keeps_its_state_and_can_resume(tmp_path, clone):
    first = record(current.FedAdam(fraction_evaluate=0), tmp_path / "run")
    arrays = first.start(Grid(), as_record(INITIAL), 2).arrays
    unrecorded, second = clone(first), clone(clone(first))
    expected = unrecorded.start(Grid(), arrays, 2).arrays["w"].numpy()
    assert len(Run(tmp_path / "run").rounds) == 2
    record(second, tmp_path / "run", resume=True).start(Grid(), arrays, 2)
    run = Run(tmp_path / "run")
    assert (len(run.rounds), run.rounds[2].fresh_server) == (4, False)
    assert np.array_equal(run.latest()["w"], expected)


def test_the_clients_mods_need_neither_torch_nor_the_rest_of_fedworth():
    code = (
        "import sys; from fedworth.integrations.flower import allow_solo, declare_name; "
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pandas", "safetensors", "numba", "sklearn"} & set(loaded.split())
    assert "fedworth." not in "".join(re.findall("^(?:from|import) .*", inspect.getsource(mods), re.M))


def test_a_bad_update_does_not_stop_training(tmp_path, caplog):
    def train(arrays, node, number):
        return trained(arrays, node, number) | (
            {"w": arrays["w"] * np.nan} if (node, number) == (2, 3) else {}
        )

    start(record(current.FedAvg(), tmp_path / "run"), Grid(train=train))
    run = Run(tmp_path / "run")
    assert len(run.rounds) == 2
    assert "round 3, client 'b' has non-finite numbers" in run.incomplete
    assert [caplog.text.count(words) for words in ("RECORDING FAILED", "NOT RECORDED")] == [1, 2]
    # Nor does it stop a server that restarts from a later model of its own.
    start(record(current.FedAvg(), tmp_path / "run", resume=True))
    assert (Run(tmp_path / "run").fingerprint, Run(tmp_path / "run").incomplete) == (
        run.fingerprint,
        run.incomplete,
    )


@pytest.mark.parametrize("full_from", [0, 3])
def test_a_full_disk_does_not_stop_training(tmp_path, monkeypatch, caplog, full_from):
    def fill():
        def fsync(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)

    def train(arrays, node, number):
        if number == full_from:
            fill()
        return trained(arrays, node, number)

    if not full_from:
        fill()
    final = start(record(current.FedAvg(), tmp_path / "run"), Grid(train=train))
    assert np.array_equal(final, start(current.FedAvg()))
    assert "RECORDING FAILED" in caplog.text
    if full_from:
        assert (len(Run(tmp_path / "run").rounds), "No space" in Run(tmp_path / "run").incomplete) == (
            2,
            True,
        )


def test_names(tmp_path, caplog):
    grid = Grid(["ignored", "alice", "twin", "twin", None, "bob"], registered={1: "alice"})
    start(record(current.FedAvg(), tmp_path / "run"), grid, rounds=1)
    (round_,) = Run(tmp_path / "run").rounds
    by_node = {int(weight) - 10: name for name, weight in round_.weights.items()}
    assert [by_node[node][:6] for node in (1, 3, 4, 6)] == ["alice", "twin (", "twin (", "bob"]
    assert by_node[2].startswith("key-")  # it claimed a registered name
    assert by_node[5].startswith("key-")
    assert round_.authenticated == {"alice"}
    assert "node 5 has no name of its own" in caplog.text


def names_after(path, grid, nodes):
    """Resume for one round with only `nodes` connected, and return each one's name."""
    grid.names = {node: grid.names[node] for node in nodes}
    initial = (
        {key: tensor.numpy() for key, tensor in Run(path).latest().items()} if path.exists() else INITIAL
    )
    start(
        record(current.FedAvg(min_train_nodes=1, min_available_nodes=1), path, resume=True), grid, initial, 1
    )
    assert Run(path).incomplete is None
    return {int(weight) - 10: name for name, weight in Run(path).rounds[-1].weights.items()}


@pytest.mark.parametrize("second", ["site", "Site"])
def test_nodes_registered_under_one_name_stay_apart_across_restarts(tmp_path, second):
    def names(*nodes):
        return names_after(tmp_path / "run", Grid("xyz", registered={1: "site", 2: second}), nodes)

    assert names(1) == {1: "site"}
    other = names(2)[2]
    assert other.startswith(f"{second} (key-")
    assert names(1, 2) == {1: "site", 2: other}


def test_declared_names_that_read_alike_stay_apart(tmp_path):
    def names(*nodes):
        return names_after(tmp_path / "run", Grid(["alice", "Alice", "alice", "alice"]), nodes)

    assert names(1) == {1: "alice"}
    assert names(2)[2].startswith("Alice (key-")
    assert names(3) == {3: "alice"}  # the first, back under a new id
    both = names(3, 4)
    assert (both[3], both[4][:11]) == ("alice", "alice (key-")


def test_numbered_arrays_need_names_and_masks_are_left_out(tmp_path):
    grid = Grid(train=lambda arrays, *rest: {"0": trained({"w": arrays["0"]}, *rest)["w"], "1": arrays["1"]})
    initial = {"0": INITIAL["w"], "1": np.array([0, -np.inf])}

    def run(**keys):
        strategy = record(current.FedAvg(fraction_evaluate=0), tmp_path / "run", **keys)
        strategy.start(grid, as_record(initial), 2)

    with pytest.raises(FedworthError, match="numbered, not named"):
        run()
    run(keys=["w", "mask"])
    assert (Run(tmp_path / "run").shapes, Run(tmp_path / "run").incomplete) == (
        {"w": torch.Size([600])},
        None,
    )
