"""Solo runs and scoring at the sites, with Flower's own ClientApps and workflows in this process."""

import copy
import os
import random
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.deployments import QUIET

os.environ.update(QUIET)
pytest.importorskip("flwr")

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import fixedclipping_mod as legacy_clipping_mod
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.proto.node_pb2 import NodeInfo
from flwr.server import LegacyContext, Server, ServerConfig, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as current

import fedworth
from fedworth import FedworthError, Run
from fedworth.integrations.flower import allow_solo, declare_name, record, value_at_sites
from fedworth.integrations.flower.mods import DECLARED
from tests.test_flower import Mailbox, _identity  # noqa: F401

# In each round a member goes half of the way to its own target. Its test data prefers the number 2.
TARGETS = {"a": 1.0, "b": 2.0, "c": 4.0, "d": 3.0}
ROWS = {"a": 10, "b": 20, "c": 30, "d": 40}
KEYS = ["w", "mask"]
MASK = np.array([0, -np.inf])


def step(w, name, config):
    return w + config.get("rate", 0.5) * (TARGETS[name] - w)


def loss(w, name):
    return float(abs(w[0] - 2) * TARGETS[name])


def message_app(mods=(declare_name,), counts=False):
    """With `counts`, a client keeps a count of its calls, and trains on it."""
    app = ClientApp(mods=list(mods))

    def count(context):
        calls = context.state.get("calls", {"n": 0})["n"]
        context.state["calls"] = ConfigRecord({"n": calls + 1})
        return calls * counts

    @app.train()
    def train(message, context):
        (w, *rest), name = message.content["arrays"].to_numpy_ndarrays(), context.node_config["name"]
        arrays = ArrayRecord([step(w, name, message.content["config"]) + count(context), *rest])
        metrics = MetricRecord({"num-examples": ROWS[name], "train_loss": 1.0})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        w, name = message.content["arrays"].to_numpy_ndarrays()[0], context.node_config["name"]
        score = loss(w, name) * message.content["config"].get("scale", 1) + count(context)
        metrics = MetricRecord({"num-examples": ROWS[name], "loss": score})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


class Client(NumPyClient):
    def __init__(self, name):
        self.name = name

    def fit(self, parameters, config):
        return [step(parameters[0], self.name, config)], ROWS[self.name], {}

    def evaluate(self, parameters, config):
        return loss(parameters[0], self.name), ROWS[self.name], {}


def legacy_app(*mods):
    return ClientApp(lambda context: Client(context.node_config["name"]).to_client(), mods=list(mods))


class Grid(Mailbox):
    """Delivers copies, as a network does.

    `fails(name, group)` says which messages get an error, and `leaves` at which one a node goes for good.
    """

    run = SimpleNamespace(run_id=1)

    def __init__(self, app, names="abc", first_id=2, fails=lambda *_: False, leaves=None):
        self.app, self.fails, self.next_id, self.contexts, self.sent = app, fails, first_id, {}, []
        self.leaves = leaves
        for name in names:
            self.connect(name)

    def connect(self, name):
        self.contexts[self.next_id] = Context(1, self.next_id, {"name": name}, RecordDict(), {})
        self.next_id += 1

    def get_node_ids(self):
        return list(self.contexts)

    def get_nodes(self):
        return [NodeInfo(node_id=node, public_key=bytes([node])) for node in self.contexts]

    def send_and_receive(self, messages, timeout=None):
        """For Flower's older workflows, which call it from many threads."""
        messages = list(messages)
        replies = list(self.answer(messages))
        assert len(replies) == len(messages), "It waits for a reply that will never come."
        return replies

    def answer(self, messages):
        for message in messages:
            node, group = message.metadata.dst_node_id, message.metadata.group_id
            if node in self.contexts and (self.contexts[node].node_config["name"], group) == self.leaves:
                del self.contexts[node]
            if node in self.contexts:
                yield self.reply(copy.deepcopy(message))

    def reply(self, message):
        context, group = self.contexts[message.metadata.dst_node_id], message.metadata.group_id
        self.sent.append((context.node_config["name"], group))
        try:
            if self.fails(*self.sent[-1]):
                raise OSError("out of memory")
            return self.app(message, context)
        except Exception as error:
            return Message(Error(0, str(error)), reply_to=message)


def start(strategy, grid, rounds=3, masks=(), **options):
    random.seed(0)
    np.random.seed(0)
    result = strategy.start(grid, ArrayRecord([np.zeros(1), *masks]), rounds, **options)
    return result.arrays.to_numpy_ndarrays()[0].item()


def workflow(strategy, grid, secure=False):
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(num_rounds=3), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2) if secure else None)(grid, context)


def legacy_fedavg(**options):
    return legacy.FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(1)]), **options)


def alone(path):
    """Each client's last solo checkpoint: its rounds and its number."""
    run = Run(path)
    assert run.incomplete is None
    assert not any(solo.late for solos in run.solos.values() for solo in solos)
    last = {client: solos[-1].rounds for client, solos in run.solos.items()}
    return {client: (n, run.solo_checkpoint(client, n)["w"].item()) for client, n in last.items()}


THREE_ROUNDS = {name: (3, TARGETS[name] * 7 / 8) for name in "abc"}


def central(weights):
    return -sum(loss(weights["w"], name) * ROWS[name] for name in "abc") / 60


@pytest.mark.parametrize(
    ("make", "game"),
    [
        (lambda: current.FedAvg(fraction_train=0.7), "replay"),
        (current.FedMedian, "blend"),
        (current.FedTrimmedAvg, "blend"),
        (current.Krum, "blend"),
        (lambda: current.QFedAvg(client_learning_rate=0.5), "blend"),
        (lambda: current.DifferentialPrivacyServerSideFixedClipping(current.FedAvg(), 0.1, 1, 3), "blend"),
        (lambda: current.DifferentialPrivacyServerSideAdaptiveClipping(current.FedAvg(), 0.01, 3), "blend"),
    ],
)
def test_any_rule_trains_as_without_solo_runs_and_is_valued_at_the_sites(tmp_path, make, game):
    grid = Grid(message_app())
    final = start(record(make(), tmp_path, keys=["w"], solo=True, reveal_solo_models=True), grid)
    assert final == start(make(), Grid(message_app())) == Run(tmp_path).latest()["w"].item()
    assert alone(tmp_path) == THREE_ROUNDS
    result = value_at_sites(tmp_path, grid, metric="loss", share_models=True)
    assert result.game == game
    fedworth.verify(result)
    assert result.values == pytest.approx(fedworth.value(tmp_path, evaluate=central).values)


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_solo_runs_follow_the_strategys_schedule_and_leave_it_untouched(tmp_path, can_be_copied):
    class Halving(current.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] /= 2
            return super().configure_train(server_round, arrays, config, grid)

    def final(strategy):
        strategy.uncopyable = None if can_be_copied else (n for n in ())
        return start(strategy, Grid(message_app()), 2, train_config=ConfigRecord({"rate": 1.0}))

    assert final(record(Halving(), tmp_path, keys=["w"], solo=True)) == final(Halving())
    assert alone(tmp_path)["a"] == (2, 0.625 if can_be_copied else 0.75)


def test_a_solo_run_is_a_federation_of_one_under_the_rule_inside_a_wrapper(tmp_path):
    strategy = current.DifferentialPrivacyClientSideFixedClipping(current.FedAdam(), 0.1, 100, 3)
    strategy = record(strategy, tmp_path, keys=["w"], solo=True, reveal_solo_models=True)
    start(strategy, Grid(message_app([declare_name, fixedclipping_mod])))
    one = current.FedAdam(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
    assert alone(tmp_path)["b"] == (3, pytest.approx(start(one, Grid(message_app(), "b"))))


def test_a_clients_state_is_kept_apart(tmp_path):
    grid = Grid(message_app(counts=True))
    final = start(record(current.FedAvg(fraction_evaluate=0), tmp_path, keys=["w"], solo=True), grid)
    assert final == start(current.FedAvg(fraction_evaluate=0), Grid(message_app(counts=True)))
    assert alone(tmp_path)["a"] == (3, 7 / 8 + 1 / 2 + 2)
    result = value_at_sites(tmp_path, grid, metric="loss", share_models=True)
    assert result.values == pytest.approx(fedworth.value(tmp_path, evaluate=central).values)


@pytest.mark.parametrize("mods", ["", "mods=[declare_name]"])
def test_an_app_whose_clients_keep_state_needs_the_mod(tmp_path, mods):
    (tmp_path / "pyproject.toml").write_text('[tool.flwr.app.components]\nclientapp = "client:app"')
    (tmp_path / "client.py").write_text(f"app = ClientApp({mods})\ndef train(m, c: Context): load(c.state)")
    (tmp_path / "server.py").write_text("record(strategy, path, solo=True)")
    given = {"record": record, "strategy": current.FedAvg(), "path": tmp_path / "run"}
    if mods:
        runpy.run_path(str(tmp_path / "server.py"), given)
    else:
        with pytest.raises(FedworthError, match=r"client.py use context.state.*declare_name"):
            runpy.run_path(str(tmp_path / "server.py"), given)


def test_a_late_joiner_trains_alone_before_it_sees_a_global_model(tmp_path):
    grid = Grid(message_app())

    def between_rounds(done, _):
        if done == 1:
            grid.connect("d")
            del grid.contexts[2]
            grid.connect("a")  # back under a new id

    start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), grid, evaluate_fn=between_rounds)
    assert alone(tmp_path) == THREE_ROUNDS | {"d": (2, 2.25)}
    assert [group for name, group in grid.sent if name == "d"][:3] == [
        "fedworth-solo-1",
        "fedworth-solo-2",
        "",
    ]


def test_solo_runs_resume_after_a_restart(tmp_path):
    def killed(_, group):
        if group == "fedworth-solo-3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), Grid(message_app(), fails=killed))
    grid = Grid(message_app(), first_id=12)
    start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True, resume=True), grid)
    assert alone(tmp_path) == THREE_ROUNDS
    assert ("a", "fedworth-solo-2") not in grid.sent


@pytest.mark.parametrize("api", [current, legacy])
def test_a_client_that_fails_alone_does_not_stop_training(tmp_path, api):
    def fails(*sent):
        return sent in {("a", "fedworth-solo-1"), ("b", "fedworth-solo-3")}

    if api is current:
        start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), Grid(message_app(), fails=fails))
    else:
        grid = Grid(legacy_app(declare_name), fails=fails)
        workflow(record(legacy_fedavg(), tmp_path, keys=["w"], solo=True), grid)
    assert alone(tmp_path) == {"b": (2, 1.5), "c": (3, 3.5)}
    assert [round_.weights for round_ in Run(tmp_path).rounds] == [{"a": 10, "b": 20, "c": 30}] * 3


@pytest.mark.parametrize("api", [current, legacy])
def test_a_node_that_leaves_in_its_solo_run_is_not_waited_for(tmp_path, caplog, api):
    leaves = ("b", "fedworth-solo-3")
    if api is current:
        start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), Grid(message_app(), leaves=leaves))
    else:
        grid = Grid(legacy_app(declare_name), leaves=leaves)
        workflow(record(legacy_fedavg(), tmp_path, keys=["w"], solo=True), grid)
    assert alone(tmp_path) == THREE_ROUNDS | {"b": (2, 1.5)}
    assert "node is unavailable" in caplog.text
    assert "never come" not in caplog.text
    assert [round_.weights for round_ in Run(tmp_path).rounds] == [{"a": 10, "c": 30}] * 3


def test_a_site_that_leaves_while_it_scores_is_not_waited_for(tmp_path):
    grid = Grid(message_app(), leaves=("c", "fedworth-score-0"))
    start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), grid)
    with pytest.raises(FedworthError, match=r"node is unavailable.*without_sites=\['c'\]"):
        value_at_sites(tmp_path, grid, metric="loss", share_models=True)


def test_solo_runs_on_a_server_without_a_grid(tmp_path):
    def proxy(name):
        def fit(order, *_):
            if name == "c":
                return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, "no fit"), order.parameters, 0, {})
            result = Client(name).to_client().fit(order)
            result.metrics[DECLARED] = name
            return result

        return SimpleNamespace(cid=name, fit=fit)

    manager = SimpleClientManager()
    for name in "abc":
        manager.register(proxy(name))
    strategy = record(legacy_fedavg(fraction_evaluate=0), tmp_path, keys=["w"], solo=True)
    Server(client_manager=manager, strategy=strategy).fit(3, None)
    assert alone(tmp_path) == {name: THREE_ROUNDS[name] for name in "ab"}


def test_a_federation_that_stops_early_is_valued_as_one_planned_that_short(tmp_path):
    def values(path, rounds, **options):
        start(
            record(current.FedMedian(), path, keys=["w"], solo=True), Grid(message_app()), rounds, **options
        )
        assert len(Run(path).rounds) == 2
        return fedworth.value(path, evaluate=central).values

    stopped = values(tmp_path / "stopped", 8, should_stop=lambda done, _: done == 2)
    assert stopped == pytest.approx(values(tmp_path / "short", 2))


def test_clients_with_no_mod_and_a_mask(tmp_path):
    grid = Grid(message_app(mods=()))
    strategy = record(current.FedAvg(), tmp_path, keys=KEYS, solo=True)
    start(
        strategy,
        grid,
        masks=[MASK],
        evaluate_config=ConfigRecord({"scale": 2, "cap": np.inf, "key": b"\xff"}),
    )
    assert sorted(alone(tmp_path).values()) == list(THREE_ROUNDS.values())
    result = value_at_sites(tmp_path, grid, metric="loss", share_models=True)
    assert result.values == pytest.approx(fedworth.value(tmp_path, evaluate=lambda w: 2 * central(w)).values)


def test_a_rule_of_ones_own_is_valued_from_solo_runs(tmp_path, caplog):
    class Unweighted(current.FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                reply.content["metrics"]["num-examples"] = 1
            return super().aggregate_train(server_round, replies)

    start(record(Unweighted(), tmp_path, keys=["w"], solo=True), Grid(message_app()))
    assert "valued from its solo runs" in caplog.text
    assert fedworth.value(tmp_path, evaluate=central).game == "blend"


def test_replies_that_cannot_be_recorded_are_refused_before_the_first_round(tmp_path):
    def add_variates(message, context, call_next):
        reply = call_next(message, context)
        reply.content["variates"] = ArrayRecord([np.zeros(1)])
        return reply

    grid = Grid(message_app([add_variates]))
    with pytest.raises(FedworthError, match="must hold one ArrayRecord"):
        start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), grid)
    assert {group for _, group in grid.sent} == {"fedworth-solo-1"}


@pytest.mark.parametrize("noise", [False, True])
def test_secure_aggregation(tmp_path, noise):
    strategy, grid = (
        legacy_fedavg(),
        Grid(legacy_app(allow_solo(secaggplus_mod), *[legacy_clipping_mod] * noise)),
    )
    strategy = legacy.DifferentialPrivacyClientSideFixedClipping(strategy, 0.01, 9, 3) if noise else strategy
    workflow(record(strategy, tmp_path, keys=["w"], solo=True, reveal_solo_models=True), grid, secure=True)
    assert alone(tmp_path) == THREE_ROUNDS
    rounds = [(round_.has_models, round_.weights) for round_ in Run(tmp_path).rounds]
    assert rounds == [(False, {"a": 10, "b": 20, "c": 30})] * 3
    result = value_at_sites(tmp_path, grid, metric="loss", share_models=True)
    assert result.values == pytest.approx(fedworth.value(tmp_path, evaluate=central).values)
    # A node that has been in a secure round sends no more models in the clear.
    reply = grid.reply(Message(RecordDict(), 2, "train", group_id="fedworth-solo-1"))
    assert "trains alone no more" in reply.error.reason


@pytest.mark.parametrize(
    ("terms", "cure"),
    [
        ({}, "solo=True and reveal_solo_models=True"),
        ({"solo": True}, "reveal_solo_models=True"),
        ({"solo": True, "reveal_solo_models": True}, r"allow_solo\(secaggplus_mod\)"),
    ],
)
def test_secure_aggregation_needs_the_consent_of_server_and_clients(tmp_path, terms, cure):
    grid = Grid(legacy_app(secaggplus_mod))
    with pytest.raises(FedworthError, match=cure):
        workflow(record(legacy_fedavg(), tmp_path, keys=["w"], **terms), grid, secure=True)
    assert {group for _, group in grid.sent} == ({"fedworth-solo-1"} if len(terms) == 2 else set())


def test_a_privacy_wrapper_needs_consent(tmp_path):
    with pytest.raises(FedworthError, match="reveal_solo_models=True"):
        record(
            current.DifferentialPrivacyServerSideFixedClipping(current.FedAvg(), 1, 1, 3), tmp_path, solo=True
        )


def test_scoring_in_a_later_app_needs_consent_and_every_member(tmp_path):
    start(record(current.FedAvg(), tmp_path, keys=["w"], solo=True), Grid(message_app()))
    grid = Grid(message_app(), "cba", first_id=12)

    def valued(grid, **options):
        return value_at_sites(tmp_path, grid, **{"metric": "loss", "share_models": True} | options)

    with pytest.raises(FedworthError, match="share_models=True"):
        valued(grid, share_models=False)
    assert not grid.sent
    with pytest.raises(FedworthError, match="reports num-examples, loss, and no 'accuracy'"):
        valued(grid, metric="accuracy")
    assert valued(grid).values == pytest.approx(fedworth.value(tmp_path, evaluate=central).values)

    for grid in (Grid(message_app(), "ab"), Grid(message_app(), fails=lambda name, _: name == "c")):
        with pytest.raises(FedworthError, match=r"without_sites=\['c'\]"):
            valued(grid)
        grid.sent.clear()
        assert valued(grid, without_sites=["c"]).test_rows == 30
        assert {name for name, _ in grid.sent} == {"a", "b"}
