"""Models as NVFlare carries them, and tasks that the job's own controller does not see."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from nvflare.apis.controller_spec import Task
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.run.states import State, as_tensor

_POLL_SECONDS = 0.02


def loaded(params: Mapping[str, Any]) -> dict[str, Any]:
    """NVFlare may have left a model's tensors on the disk."""
    return {key: a.materialize() if hasattr(a, "materialize") else a for key, a in params.items()}


def copied(params: Mapping[str, Any]) -> State:
    """The numbers in a model, which NVFlare goes on to change in place. Settings in words are left out."""
    state = {}
    for key, entry in loaded(params).items():
        with suppress(TypeError, ValueError):
            state[key] = as_tensor(entry).clone()
    return state


def has_arrays(params: Mapping[str, Any]) -> bool:
    """False for the settings from which scikit-learn's clients build their first model."""
    return any(getattr(entry, "ndim", 0) for entry in params.values())


def holds(params: Mapping[str, Any], sent: State) -> bool:
    """Whether the tensors that it shares with `sent` are as they were."""
    kept = {key: params[key] for key in params.keys() & sent.keys()}
    found = copied(kept)
    return found.keys() == kept.keys() and all(
        tensor.shape == sent[key].shape and bool((tensor == sent[key]).all()) for key, tensor in found.items()
    )


def like(template: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """`template` with the numbers of `model`, as the tensors or NumPy arrays that the clients expect."""
    params = dict(template)
    for key in template.keys() & model.keys():
        entry, tensor = template[key], as_tensor(model[key]).clone()
        if isinstance(entry, Tensor):
            params[key] = tensor.to(entry.dtype) if entry.is_floating_point() else tensor
        elif tensor.ndim or isinstance(entry, np.ndarray | np.generic):
            params[key] = tensor.numpy()
        else:
            params[key] = tensor.item()
    return params


def ask(
    broadcast: Callable[..., None],
    name: str,
    messages: Sequence[tuple[Any, list[str]]],
    timeout: int,
    fl_ctx: Any,
) -> list[dict[str, Any]]:
    """Send each message to its sites. For each, every site's reply, or an exception that says why not."""
    replies: list[dict[str, Any]] = []
    tasks = []
    for message, sites in messages:
        found: dict[str, Any] = dict.fromkeys(sites, FedworthError("no reply"))

        def take(client_task: Any, fl_ctx: Any, found: dict[str, Any] = found) -> None:
            code = client_task.result.get_return_code()
            is_ok = code in (None, ReturnCode.OK)
            found[client_task.client.name] = client_task.result if is_ok else FedworthError(str(code))

        replies.append(found)
        tasks.append(Task(name, message, timeout=timeout, result_received_cb=take))
        broadcast(tasks[-1], fl_ctx, sites, len(sites), 0)
    # A controller may count the standing tasks, so these must be gone and not only finished.
    while any(task.is_standing for task in tasks):
        if fl_ctx.get_prop(FLContextKey.RUNNER).abort_signal.triggered:
            raise JobAbortedError
        time.sleep(_POLL_SECONDS)
    return replies


class JobAbortedError(BaseException):
    """Like KeyboardInterrupt, it is no failure of the recording, and passes through its guards."""
