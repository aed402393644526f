"""A server component that follows a workflow through its events."""

import threading
from pathlib import Path
from typing import Any

from nvflare.apis.dxo import from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from fedworth.errors import FedworthError, refusing
from fedworth.integrations.live import LiveRecording
from fedworth.integrations.nvflare.rounds import OpenRound, copied
from fedworth.integrations.nvflare.rules import rule_of
from fedworth.run.servers import as_rule
from fedworth.run.states import State


class RunRecorder(FLComponent):  # type: ignore[misc]
    """Records each round in the server's folder `path`. It takes no part in the training.

    `server` states the rule of a controller of your own, as in "fedavgm,momentum=0.9".
    `resume` and `policy` are the Recorder's.
    """

    def __init__(
        self, path: str, resume: bool = False, server: str | None = None, policy: str | None = None
    ) -> None:
        super().__init__()
        if not Path(path).is_absolute():
            raise FedworthError(f"{path} must be an absolute path: NVFlare deletes a job's own folder.")
        # NVFlare writes a job's configuration from attributes with the arguments' names.
        self.path, self.resume, self.server, self.policy = path, resume, server, policy
        self._recording: LiveRecording | None = None
        self._lock = threading.RLock()  # each client's events come on a thread of its own
        self._parts: list[Any] = []
        self._round = OpenRound()

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type not in _EVENTS:
            return
        with self._lock:
            if self._recording is None or not self._recording.begun:
                self._set_up(event_type, fl_ctx)
            if (recording := self._recording) is None or not recording.begun:
                return
            if not recording.failure:
                with recording.guarded():
                    self._follow(recording, event_type, fl_ctx)
            elif event_type in (AppEventType.AFTER_AGGREGATION, EventType.END_RUN):
                recording.remind()
            if event_type == EventType.END_RUN:
                recording.close()

    def _set_up(self, event_type: str, fl_ctx: Any) -> None:
        """A mistake here stops the job, since nothing has been trained yet."""
        try:
            with refusing("Cannot begin to record", Exception):
                if event_type == EventType.START_RUN:
                    self._parts = list(fl_ctx.get_engine().run_manager.components.values())
                    rule = rule_of(self._parts)
                    self._recording = LiveRecording(
                        self.path, as_rule(self.server or rule), self.resume, self.policy, self.logger
                    )
                elif event_type == AppEventType.BEFORE_TRAIN_TASK and self._recording:
                    self._recording.begin(_sent(fl_ctx))
                elif event_type == EventType.END_RUN and self._recording:
                    self._recording.fail("No workflow sent a model to the clients for training.")
        except FedworthError as error:
            self._recording = None
            self.system_panic(f"fedworth: {error}", fl_ctx)

    def _follow(self, recording: LiveRecording, event_type: str, fl_ctx: Any) -> None:
        round_ = self._round
        if event_type in (AppEventType.ROUND_STARTED, EventType.END_RUN):
            round_.check_not_waiting()
            self._round = OpenRound()
        elif event_type == AppEventType.BEFORE_TRAIN_TASK and round_.sent is None:
            round_.sent = _sent(fl_ctx)
        elif event_type == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            if fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED):
                dxo = from_shareable(fl_ctx.get_prop(AppConstants.TRAINING_RESULT))
                round_.accept(fl_ctx.get_peer_context().get_identity_name(), dxo, recording.model)
        elif event_type == AppEventType.BEFORE_AGGREGATION:
            round_.check_not_waiting()
            round_.read_aggregators(self._parts)
        elif event_type == AppEventType.AFTER_AGGREGATION:
            round_.read_result(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT))
        elif event_type == AppEventType.AFTER_SHAREABLE_TO_LEARNABLE:
            if round_.sent:
                recording.check_sent(round_.sent)
            models = round_.models()
            aggregate = copied(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])
            # Only a provisioned federation has its clients show certificates.
            proven = list(models) if fl_ctx.get_prop(FLContextKey.SECURE_MODE) else []
            recording.add_round(models, round_.weights, aggregate or None, proven, not recording.added)
            self._round = OpenRound()


_EVENTS = {
    EventType.START_RUN,
    AppEventType.ROUND_STARTED,
    AppEventType.BEFORE_TRAIN_TASK,
    AppEventType.AFTER_CONTRIBUTION_ACCEPT,
    AppEventType.BEFORE_AGGREGATION,
    AppEventType.AFTER_AGGREGATION,
    AppEventType.AFTER_SHAREABLE_TO_LEARNABLE,
    EventType.END_RUN,
}


def _sent(fl_ctx: Any) -> State:
    return copied(from_shareable(fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)).data)
