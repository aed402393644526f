"""The NVFlare component, fed the events of a FedAvg controller. test_nvflare_jobs.py runs real ones."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("nvflare")

from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ServerCommandKey
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants as Keys
from nvflare.app_common.app_event_type import AppEventType as Events
from nvflare.app_common.workflows.cyclic import Cyclic
from nvflare.app_opt.pt.fedopt import PTFedOptModelShareableGenerator as Optimiser
from nvflare.job_config.api import FedJob

from fedworth import FedworthError, Run
from fedworth.aggregation.check import check_aggregates
from fedworth.integrations.nvflare import RunRecorder, record
from fedworth.integrations.nvflare.rules import survey
from fedworth.run.servers import FedAdagrad, FedAvgM


def filled(number, keys=("w", "local")):
    return {key: np.full(3, number, np.float32) for key in keys}


class Server:
    def __init__(self, path, model, parts=(), secure=False, **options):
        self.component, self.model, self.panics = RunRecorder(str(path), **options), model, []
        self.component.system_panic = lambda reason, _: self.panics.append(reason)
        self.engine = SimpleNamespace(run_manager=SimpleNamespace(components=dict(enumerate(parts))))
        self.secure = secure
        self.fire(EventType.START_RUN)

    def fire(self, event, props=(), client=None):
        context = SimpleNamespace(
            get_prop=(dict(props) | {FLContextKey.SECURE_MODE: self.secure}).get,
            get_engine=lambda: self.engine,
            get_peer_context=lambda: SimpleNamespace(get_identity_name=lambda: client),
        )
        self.component.handle_event(event, context)

    def round(self, updates, mean, shows_model=True):
        self.fire(Events.ROUND_STARTED)
        self.fire(
            Events.BEFORE_TRAIN_TASK, {Keys.TRAIN_SHAREABLE: DXO(DataKind.WEIGHTS, self.model).to_shareable()}
        )
        for client, (update, steps) in updates.items():
            result = DXO(DataKind.WEIGHT_DIFF, update, {"NUM_STEPS_CURRENT_ROUND": steps}).to_shareable()
            if client != "b":  # a filter may have lost the server's word for who sent it
                result.set_header(ServerCommandKey.FL_CLIENT, SimpleNamespace(name=client))
            props = {Keys.TRAINING_RESULT: result, Keys.AGGREGATION_ACCEPTED: client != "rejected"}
            self.fire(Events.AFTER_CONTRIBUTION_ACCEPT, props, client)
        self.fire(Events.BEFORE_AGGREGATION)
        self.fire(Events.AFTER_AGGREGATION, {Keys.AGGREGATION_RESULT: FLModel(params=mean)})
        for key in mean:
            self.model[key] += mean[key]
        if shows_model:
            self.fire(Events.AFTER_SHAREABLE_TO_LEARNABLE, {Keys.GLOBAL_MODEL: {"weights": self.model}})
        return self

    def end(self):
        self.fire(EventType.END_RUN)
        return Run(self.component.path)


GOOD = {"a": (filled(4), 0), "b": (filled(0), 3), "rejected": (filled(9), 9)}, filled(1, ["w"])


def test_only_what_was_averaged_is_recorded_and_a_restart_resumes(tmp_path):
    Server(tmp_path / "run", filled(0)).round(*GOOD).round({}, {}).round(*GOOD).end()
    assert "already holds a run" in Server(tmp_path / "run", filled(0)).panics[0]
    assert "differs from" in Server(tmp_path / "run", filled(0), resume=True).round(*GOOD).panics[0]
    latest = filled(2, ["w"]) | filled(0, ["local"])
    run = Server(tmp_path / "run", latest, secure=True, resume=True).round(*GOOD).end()
    assert [round_.weights for round_ in run.rounds] == [{"a": 1, "b": 3}, {}, *[{"a": 1, "b": 3}] * 2]
    assert [round_.authenticated for round_ in run.rounds[2:]] == [set(), {"a"}]
    assert (run.changed_keys(), run.incomplete) == (["w"], None)
    check_aggregates(run, ["w", "local"])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (({"a": (filled(np.nan), 1)}, filled(1)), "client 'a' has non-finite"),
        (({"a": (filled(1), 1), "b": (filled(1, ["w"]), 1)}, filled(1)), "'b' left out 'local'"),
        ((*GOOD, False), "never showed its new model"),
    ],
)
def test_a_failure_marks_the_run_and_lets_the_job_go_on(tmp_path, bad, reason):
    server = Server(tmp_path / "run", filled(0)).round(*GOOD).round(*bad).round(*GOOD)
    run = server.end()
    assert (len(run.rounds), server.panics) == (1, [])
    assert reason in run.incomplete


def optimiser(name, schedule=None, **settings):
    return Optimiser({"path": f"torch.optim.{name}", "args": settings}, schedule)


def test_server_optimisers_are_recognised():
    assert survey([optimiser("SGD", lr=0.5, momentum=0.6)]) == (FedAvgM(rate=0.5, momentum=0.6), [])
    assert survey([optimiser("Adagrad"), torch.nn.ReLU()]) == (FedAdagrad(rate=0.01, tau=1e-10), [])


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        (Cyclic, "one after another"),
        (lambda: optimiser("RMSprop"), "only SGD, Adam and Adagrad"),
        (lambda: optimiser("SGD", momentum=0.9, nesterov=True), "nesterov"),
        (lambda: optimiser("SGD", {"path": "torch.optim.lr_scheduler.StepLR"}), "one server learning rate"),
    ],
)
def test_what_cannot_be_valued_is_refused_before_training(tmp_path, part, reason):
    job = FedJob()
    job.to_server(part())
    with pytest.raises(FedworthError, match=reason):
        record(job, tmp_path / "run")
    assert reason in Server(tmp_path / "run", filled(0), [part()]).panics[0]
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_kept_in_the_jobs_own_folder():
    with pytest.raises(FedworthError, match="absolute path"):
        RunRecorder("run")
