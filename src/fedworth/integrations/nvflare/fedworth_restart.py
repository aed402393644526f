"""Starts a site's training script afresh between its solo run and the federation.

A script keeps its optimiser, its schedule and Scaffold's variates from one task to the next, and
these must not carry over. This file travels with the job, so it imports nothing of fedworth.
"""

import sys
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.client import api

SOLO = "fedworth_solo"  # a cookie on a solo run's tasks
KEPT_APART = "fedworth_kept_apart"  # a header on the replies to them


class ScriptRestarter(FLComponent):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._executor: Any = None  # of the last task
        self._was_solo = False

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.BEFORE_TASK_EXECUTION:
            is_solo = bool(fl_ctx.get_prop(FLContextKey.TASK_DATA).get_cookie(SOLO))
            if self._executor is not None and is_solo != self._was_solo:
                self._restart(fl_ctx)
            task = fl_ctx.get_prop(FLContextKey.TASK_NAME)
            self._executor = fl_ctx.get_prop(FLContextKey.RUNNER).find_executor(task)
            self._was_solo = is_solo
        elif event_type == EventType.AFTER_TASK_RESULT_FILTER and self._was_solo:
            fl_ctx.get_prop(FLContextKey.TASK_RESULT).set_header(KEPT_APART, True)

    def _restart(self, fl_ctx: Any) -> None:
        self.log_info(fl_ctx, "fedworth: starting the training script afresh")
        self._executor.handle_event(EventType.END_RUN, fl_ctx)
        api.context_dict.clear()  # or flare.init() would hand out the last script's closed connection
        # The job's own modules may hold state too, or seed a generator when they are imported.
        custom = fl_ctx.get_prop(FLContextKey.WORKSPACE_OBJECT).get_app_custom_dir(fl_ctx.get_job_id())
        own = {
            path.stem for path in Path(custom).glob("*") if path.suffix == ".py" or any(path.rglob("*.py"))
        }
        for name in [name for name in sys.modules if name.partition(".")[0] in own and name != __name__]:
            del sys.modules[name]
        self._executor.handle_event(EventType.START_RUN, fl_ctx)
