"""A server component that follows a workflow through its events and its tasks."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from nvflare.apis.dxo import DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.utils.task_utils import get_filters
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AlgorithmConstants, AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.private.privacy_manager import Scope

from fedworth.errors import FedworthError, refusing
from fedworth.integrations.live import LiveRecording, NoReplay, rule_to_record
from fedworth.integrations.nvflare.fedworth_restart import SOLO
from fedworth.integrations.nvflare.hooks import around, drop_late_solo
from fedworth.integrations.nvflare.messages import JobAbortedError, copied, has_arrays, holds
from fedworth.integrations.nvflare.paths import check_path, on_server
from fedworth.integrations.nvflare.rounds import OpenRound
from fedworth.integrations.nvflare.rules import FILTERED, SCAFFOLD, kinds, may_train, optimised_module, survey
from fedworth.integrations.nvflare.solo import NotKeptApartError, SoloRuns
from fedworth.run import Run
from fedworth.run.states import State, first_difference
from fedworth.run.validation import check_folder

_NOT_TRAINING = (AppConstants.TASK_VALIDATION, AppConstants.TASK_SUBMIT_MODEL, AppConstants.TASK_GET_WEIGHTS)


class RunRecorder(FLComponent):  # type: ignore[misc]
    """Records each round in the server's folder `path`. Its arguments are those of `record`.

    `host` names the only machine on which `path` is right.
    """

    logger: logging.Logger

    def __init__(
        self,
        path: str,
        resume: bool = False,
        server: str | None = None,
        policy: str | None = None,
        solo: bool = False,
        reveal_solo_models: bool = False,
        columns: list[str] | None = None,
        classes: list[str] | None = None,
        host: str | None = None,
    ) -> None:
        super().__init__()
        # NVFlare writes a job's configuration from attributes with the arguments' names.
        self.path, self.resume, self.server, self.policy = check_path(path), resume, server, policy
        self.solo, self.reveal_solo_models = solo, reveal_solo_models
        self.columns, self.classes, self.host = columns, classes, host
        self._recording: LiveRecording | None = None
        self._lock = threading.RLock()  # each client's events come on a thread of its own
        self._parts: list[Any] = []
        self._outgoing: list[Any] = []
        self._round = OpenRound()
        self._first: State | None = None  # what the first task held
        self._solo_runs: SoloRuns | None = None
        self._thread: int | None = None  # the controllers'
        self._training = True  # whether the controller's latest task is for training
        self._updating = self._filtered = False

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type not in _EVENTS:
            return
        with self._lock:
            if event_type == EventType.START_RUN:
                with self._setting_up(fl_ctx):
                    self._start(fl_ctx)
            elif event_type == AppEventType.BEFORE_TRAIN_TASK and self._training:
                self._sending(fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE), None, fl_ctx)
            elif (recording := self._recording) is None:
                return
            elif recording.failure:
                if event_type in (AppEventType.AFTER_AGGREGATION, EventType.END_RUN):
                    recording.remind()
            elif self._training or event_type == EventType.END_RUN:
                with recording.guarded():
                    self._follow(recording, event_type, fl_ctx)
            if event_type == EventType.END_RUN and self._recording:
                self._recording.close()

    @contextmanager
    def _setting_up(self, fl_ctx: Any) -> Iterator[None]:
        """A mistake here stops the job, since nothing has been trained yet."""
        try:
            with refusing("Cannot begin to record", Exception):
                yield
        except FedworthError as error:
            self._stop(error, fl_ctx)

    def _stop(self, error: BaseException, fl_ctx: Any) -> None:
        if self._recording:
            self._recording.close()
        self._recording = None
        self.system_panic(f"fedworth: {error}", fl_ctx)

    def _start(self, fl_ctx: Any) -> None:
        self._thread = threading.get_ident()
        self._parts = list(fl_ctx.get_engine().run_manager.components.values())
        if runner := fl_ctx.get_prop(FLContextKey.RUNNER):
            key = AppConstants.TASK_TRAIN + FilterKey.DELIMITER + FilterKey.OUT
            self._outgoing = runner.config.task_data_filters.get(key, [])
        self._open()
        for controller in (part for part in self._parts if "Controller" in kinds(part)):
            around(controller.communicator, "broadcast", partial(self._broadcast, controller))
            around(controller, "process_result_of_unknown_task", drop_late_solo)
            # Not every controller has an event for its new model.
            around(controller, "update_model", partial(self._update_model, controller))
            around(controller, "save_model", partial(self._save_model, controller))

    def _open(self, *found: NoReplay) -> LiveRecording:
        rule, obstacles = survey(self._parts, self._outgoing)
        rule = rule_to_record(rule, [*obstacles, *found], self.server, self.solo, self.reveal_solo_models)
        self._recording = LiveRecording(
            *(on_server(self.path, self.host), rule, self.resume, self.policy, self.logger),
            solo=self.solo,
            columns=self.columns,
            classes=self.classes,
        )
        return self._recording

    def _broadcast(
        self,
        controller: Any,
        send: Callable[..., None],
        task: Any,
        fl_ctx: Any,
        targets: Any = None,
        *rest: Any,
        **named: Any,
    ) -> None:
        with self._lock:
            self._training = may_train(controller) and task.name not in _NOT_TRAINING
            if self._training:
                self._sending(task.data, controller, fl_ctx)
        # From a callback, waiting for a reply would wait forever.
        if self.solo and self._training and threading.get_ident() == self._thread:
            clients = [getattr(t, "name", t) for t in targets or fl_ctx.get_engine().get_clients()]
            self._train_alone(partial(SoloRuns, controller, task, send), clients, fl_ctx)
        send(task, fl_ctx, targets, *rest, **named)

    def _train_alone(self, make: Callable[[], SoloRuns], clients: list[str], fl_ctx: Any) -> None:
        if self._recording and not self._solo_runs:
            with self._setting_up(fl_ctx):
                self._solo_runs = make()
        if (recording := self._recording) and self._solo_runs and not recording.failure:
            try:
                with recording.guarded():
                    self._solo_runs.run(recording, clients, partial(self._begin_from, recording), fl_ctx)
            except JobAbortedError:
                pass
            except NotKeptApartError as error:
                self._stop(error, fl_ctx)

    def _sending(self, message: Any, controller: Any, fl_ctx: Any) -> None:
        """A training task is about to be scheduled by `controller`, or else to go to one client."""
        if self._recording and self._first is None:
            with self._setting_up(fl_ctx):
                self._begin(self._recording, from_shareable(message), controller)
        if (recording := self._recording) and not recording.failure:
            with recording.guarded():
                params = from_shareable(message).data
                if controller and self._round.ends_with(params):
                    self._finish(recording, params, fl_ctx)
                if self._round.is_over:
                    self._round.check_not_waiting()
                    self._round = OpenRound()
                if self._round.sent is None:
                    self._round.sent = copied(params)

    def _begin(self, recording: LiveRecording, dxo: Any, controller: Any) -> None:
        if dxo.data_kind != DataKind.WEIGHTS:
            raise FedworthError(f"The server sends its clients a {dxo.data_kind}, and not one model.")
        if dxo.get_meta_prop(AlgorithmConstants.SCAFFOLD_CTRL_GLOBAL) is not None:
            recording = self._open(SCAFFOLD)  # whatever its controller is called
        self._first = first = copied(dxo.data)
        if module := optimised_module(controller):
            self._start_optimiser(module, first)
        if check_folder(recording.path, self.resume) and (run := Run(recording.path)).rounds:
            first = {key: tensor for key, tensor in first.items() if key in run.shapes or tensor.ndim}
            if not first:
                raise FedworthError(
                    f"Cannot resume {recording.path}: the job starts with no model. "
                    "Continue from fedworth.Run(path).latest(), or record in a new folder."
                )
        elif not has_arrays(dxo.data):
            return
        recording.begin(first)

    def _begin_from(self, recording: LiveRecording, reply: State) -> None:
        """Where the clients build the first model, it counts as zeros. No coalition's model depends on it."""
        first = self._first or {}
        recording.begin({key: first.get(key, torch.zeros_like(tensor)) for key, tensor in reply.items()})

    def _start_optimiser(self, module: torch.nn.Module, first: State) -> None:
        own = module.state_dict()
        if not first_difference({key: own[key].cpu() for key in first if key in own}, first):
            return
        if not self.resume:
            raise FedworthError(
                "NVFlare sends `initial_ckpt` to the clients, but its server optimiser starts from the "
                "module's own weights, so the checkpoint is lost in round 1. "
                "With resume=True, in a new folder too, the optimiser starts from the checkpoint."
            )
        module.load_state_dict(first, strict=False)

    def _follow(self, recording: LiveRecording, event_type: str, fl_ctx: Any) -> None:
        round_ = self._round
        if event_type == AppEventType.ROUND_STARTED:
            round_.is_over = True  # the next task may still show its new model
        elif event_type == EventType.END_RUN:
            round_.check_not_waiting()
            if not recording.added and not _was_aborted(fl_ctx):
                raise FedworthError("No workflow showed a round of training and its new model.")
        elif event_type == EventType.AFTER_TASK_DATA_FILTER:
            self._check_filtered(recording, fl_ctx)
        elif event_type == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            if fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED) and round_.sent is not None:
                result = fl_ctx.get_prop(AppConstants.TRAINING_RESULT)
                if not recording.begun and from_shareable(result).data_kind != DataKind.METRICS:
                    self._begin_from(recording, copied(from_shareable(result).data))
                round_.accept(fl_ctx.get_peer_context().get_identity_name(), result, recording.model)
        elif event_type == AppEventType.BEFORE_AGGREGATION:
            round_.check_not_waiting()
            round_.read_aggregators(self._parts)
        elif event_type == AppEventType.AFTER_AGGREGATION:
            round_.read_result(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT))
        elif event_type == AppEventType.AFTER_SHAREABLE_TO_LEARNABLE and not self._updating:
            model = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS]
            self._finish(recording, model, fl_ctx)

    def _check_filtered(self, recording: LiveRecording, fl_ctx: Any) -> None:
        """A filter, of the job or of the server's own policy, shows what it does only by doing it."""
        message, sent = fl_ctx.get_prop(FLContextKey.TASK_DATA), self._round.sent
        if not sent or self._filtered:
            return
        filters = fl_ctx.get_prop(FLContextKey.RUNNER).config.task_data_filters
        task = fl_ctx.get_prop(FLContextKey.TASK_NAME)
        if not get_filters(Scope.TASK_DATA_FILTERS_NAME, fl_ctx, filters, task, FilterKey.OUT):
            return
        if task in _NOT_TRAINING or message.get_cookie(SOLO) or holds(from_shareable(message).data, sent):
            return
        self._filtered = True
        try:
            NoReplay("a filter on the server's training task", FILTERED).check(self.solo, False)
        except FedworthError as error:
            if recording.added:
                raise
            self._stop(error, fl_ctx)

    def _update_model(self, controller: Any, update: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._updating = True  # a subclass may change the model after its parent's event
        try:
            model = update(*given, **named)
        finally:
            self._updating = False
        self._shown([model, *given, *named.values()], controller)
        return model

    def _save_model(self, controller: Any, save: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._shown([*given, *named.values()], controller)
        return save(*given, **named)

    def _shown(self, things: list[Any], controller: Any) -> None:
        """The first model among `things` may be the round's aggregate."""
        model = next((thing for thing in things if isinstance(thing, FLModel)), None)
        with self._lock:
            if (recording := self._recording) and not recording.failure and model:
                with recording.guarded():
                    if self._round.ends_with(model.params or {}):
                        self._finish(recording, model.params, controller.fl_ctx)

    def _finish(self, recording: LiveRecording, params: Mapping[str, Any] | None, fl_ctx: Any) -> None:
        round_, self._round = self._round, OpenRound()
        if not recording.begun:
            return
        if sent := {key: tensor for key, tensor in (round_.sent or {}).items() if key in recording.model}:
            recording.check_sent(sent)
        try:
            models = None if self._filtered else round_.models()
        except FedworthError:
            if not self.solo:
                raise
            models = None
        # Only a provisioned federation has its clients show certificates.
        proven = round_.verified & set(round_.weights) if fl_ctx.get_prop(FLContextKey.SECURE_MODE) else ()
        settings = (self._first or {}).keys() - recording.model.keys()
        aggregate = {key: tensor for key, tensor in copied(params or {}).items() if key not in settings}
        recording.add_round(models, round_.weights, aggregate or None, proven, not recording.added)


_EVENTS = {
    EventType.START_RUN,
    AppEventType.ROUND_STARTED,
    AppEventType.BEFORE_TRAIN_TASK,
    EventType.AFTER_TASK_DATA_FILTER,
    AppEventType.AFTER_CONTRIBUTION_ACCEPT,
    AppEventType.BEFORE_AGGREGATION,
    AppEventType.AFTER_AGGREGATION,
    AppEventType.AFTER_SHAREABLE_TO_LEARNABLE,
    EventType.END_RUN,
}


def _was_aborted(fl_ctx: Any) -> bool:
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    return bool(runner and runner.abort_signal.triggered)
