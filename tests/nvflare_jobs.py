"""A job's real controllers, filters and server runner, with plain functions for clients and no sockets."""

import copy
import threading
import time
from types import SimpleNamespace

from nvflare.apis.client import Client
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode, ServerCommandKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.shareable import make_reply
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.fuel.utils.class_utils import instantiate_class
from nvflare.private.event import fire_event
from nvflare.private.fed.server.server_runner import ServerRunner, ServerRunnerConfig

from fedworth.integrations.nvflare.fedworth_restart import KEPT_APART, SOLO


class Engine:
    def __init__(self, app, sites, folder, secure):
        components = app.components | {flow.id: flow.controller for flow in app.workflows}
        self.run_manager = SimpleNamespace(components=components)
        self.get_component, self.panics = components.get, []
        self.clients = [Client(name, "token") for name in sites]
        parts = [*components.values(), *(getattr(part, "aggregator", None) for part in components.values())]
        self.handlers = list({id(part): part for part in parts if hasattr(part, "handle_event")}.values())
        props = {FLContextKey.APP_ROOT: str(folder), FLContextKey.SECURE_MODE: secure}
        self.new_context = FLContextManager(self, "server", "job", {}, props).new_context
        self._folder = str(folder)

    def fire_event(self, event, context):
        if event == EventType.FATAL_SYSTEM_ERROR:
            self.panics.append(context.get_prop(FLContextKey.EVENT_DATA))
        fire_event(event, self.handlers, context)

    def get_clients(self):
        return self.clients

    def get_workspace(self):
        return SimpleNamespace(get_run_dir=lambda _: self._folder)

    def build_component(self, config):
        return instantiate_class(config["path"], config["args"])

    def register_aux_message_handler(self, **_):
        pass

    def persist_components(self, *_, **__):
        pass


ServerEngineSpec.register(Engine)


def serve(job, scripts, folder, secure=False, claims=None, restarts=True):
    """Run the job, and return why it was aborted, if it was.

    Each of `scripts` starts a site's script: a function from a task's name and FLModel to an FLModel.
    """
    app = job._deploy_map["server"].app_config
    engine = Engine(app, scripts, folder, secure)
    filters = [
        {task + FilterKey.DELIMITER + way: chain for tasks, chain in listed for task in tasks}
        for listed, way in [(app.task_data_filters, FilterKey.OUT), (app.task_result_filters, FilterKey.IN)]
    ]
    runner = ServerRunner(ServerRunnerConfig(60, 2, app.workflows, *filters), "job", engine)
    engine.handlers.append(runner)
    for flow in app.workflows:
        flow.controller._task_check_period = flow.controller.communicator._task_check_period = 0.002
    with engine.new_context() as context:
        context.set_prop(FLContextKey.RUNNER, runner)
        engine.fire_event(EventType.START_RUN, context)
    runner.status = "done" if engine.panics else "started"
    sites = [
        threading.Thread(target=_site, args=(runner, c, scripts[c.name], claims or {}, restarts), daemon=True)
        for c in engine.clients
    ]
    watchdog = threading.Timer(60, runner.abort_signal.trigger, [True])
    for thread in (*sites, watchdog):
        thread.start()
    try:
        runner._execute_run()
    finally:
        runner.status = "done"
        watchdog.cancel()
    for thread in sites:
        thread.join()
    engine.fire_event(EventType.END_RUN, engine.new_context())
    assert engine.panics or not runner.abort_signal.triggered, "the job hung"
    return " ".join(engine.panics)


def _site(runner, client, start, claims, restarts):
    def context():
        made = runner.engine.new_context()
        made.set_peer_context(
            FLContextManager(None, claims.get(client.name, client.name), "job").new_context()
        )
        return made

    script, was_solo = start(), False
    while runner.status != "done":
        name, task_id, message = runner.process_task_request(client, context())
        if not task_id:
            time.sleep(0.002)
            continue
        is_solo = bool(message.get_cookie(SOLO))
        script, was_solo = start() if is_solo != was_solo else script, is_solo
        try:
            sent = script(name, FLModelUtils.from_shareable(copy.deepcopy(message)))
            reply = FLModelUtils.to_shareable(copy.deepcopy(sent))
        except Exception as error:
            print(client.name, repr(error))
            reply = make_reply(ReturnCode.EXECUTION_EXCEPTION)
        reply.set_cookie_jar(message.get_cookie_jar())
        reply.set_header(ServerCommandKey.FL_CLIENT, client)
        reply.set_header(KEPT_APART, is_solo and restarts)
        runner.process_submission(client, name, task_id, reply, context())
