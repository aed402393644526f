"""Solo runs, sent as the job's own training task just before a client's first one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from nvflare.app_common.app_constant import AppConstants

from fedworth.errors import FedworthError
from fedworth.integrations.live import LiveRecording
from fedworth.integrations.nvflare.fedworth_restart import KEPT_APART
from fedworth.integrations.nvflare.messages import ask
from fedworth.integrations.nvflare.solo_server import SoloServer
from fedworth.integrations.solo_runs import keeping_random_state, train_alone
from fedworth.run.servers import Other
from fedworth.run.states import State


class NotKeptApartError(BaseException):
    """It passes through the recording's guards, since the job must stop before it trains."""


class SoloRuns:
    """`task` is the controller's first for training, and `broadcast` sends one past the recorder."""

    def __init__(self, controller: Any, task: Any, broadcast: Callable[..., None]) -> None:
        counts = (getattr(controller, name, None) for name in ("num_rounds", "_num_rounds"))
        self._rounds = next(filter(None, counts), task.data.get_header(AppConstants.NUM_ROUNDS))
        if not self._rounds:
            raise FedworthError(
                f"Solo runs take as many rounds as the federation, and {type(controller).__name__} does not "
                "say how many that is. Give it the attribute num_rounds."
            )
        self._template = SoloServer(controller, copy.deepcopy(task.data))
        self._name, self._timeout, self._broadcast = task.name, task.timeout, broadcast
        self._asked: set[str] = set()

    def run(
        self, recording: LiveRecording, clients: list[str], begin: Callable[[State], None], fl_ctx: Any
    ) -> None:
        """Train those of `clients` that are new. `begin` takes a first model, if the server had none."""
        clients = [client for client in clients if client not in self._asked | recording.joined]
        self._asked |= set(clients)
        servers = {client: self._template.fresh() for client in clients}
        first: dict[str, State | Exception] = {}

        def train(number: int, models: dict[str, State]) -> dict[str, State | Exception]:
            early = {client: first.pop(client) for client in models if client in first}
            if early and number == 1:
                return early
            messages = [(servers[client].message(model), [client]) for client, model in models.items()]
            replies = ask(self._broadcast, self._name, messages, self._timeout, fl_ctx)
            return {c: _step(servers[c], c, result) for reply in replies for c, result in reply.items()}

        # An aggregator may draw its noise from torch.
        with keeping_random_state(), torch.random.fork_rng(devices=[]):
            if not recording.begun:
                first |= train(1, {client: {} for client in clients})
                for model in [model for model in first.values() if isinstance(model, dict)][:1]:
                    begin(model)
            if recording.begun:
                # The steps are the copied controller's, so the shared loop must take none.
                train_alone(recording, clients, self._rounds - recording.added, train, Other())


def _step(server: SoloServer, client: str, result: Any) -> State | Exception:
    if isinstance(result, Exception):
        return result
    if not result.get_header(KEPT_APART):
        raise NotKeptApartError(
            f"Nothing restarts the script of {client!r} after its solo run, so its optimiser would carry "
            "over. Use record(job, ..., solo=True), which adds fedworth_restart.py to the clients."
        )
    try:
        return server.step(client, result)
    except Exception as error:
        return error
