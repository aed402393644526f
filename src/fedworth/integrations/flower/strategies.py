"""The entry point."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from fedworth.errors import FedworthError
from fedworth.files import PathLike
from fedworth.integrations.flower.hooks import NEEDS_KEYS, LegacyHooks, MessageHooks
from fedworth.integrations.flower.rules import rule_of
from fedworth.integrations.live import LiveRecording
from fedworth.policy import PolicyChoice
from fedworth.run.servers import ServerRule, as_rule

Strategy = TypeVar("Strategy")


def record(
    strategy: Strategy,
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    resume: bool = False,
    server: ServerRule | str | None = None,
    policy: PolicyChoice = None,
) -> Strategy:
    """Have `strategy` record each round in the folder `path`, and return it. It trains as before.

    `keys` names arrays that are only numbered, as all are in `flwr.server.strategy`.
    `server` states the rule of a strategy of your own; Flower's are recognised.
    `resume` and `policy` are the Recorder's.
    """
    is_legacy = hasattr(strategy, "aggregate_fit")
    if (not is_legacy and not hasattr(strategy, "aggregate_train")) or isinstance(strategy, type):
        raise FedworthError(f"Expected a Flower strategy, such as FedAvg(), not {strategy!r}.")
    rule = rule_of(strategy)
    if is_legacy and keys is None:
        raise FedworthError(f"A strategy from flwr.server.strategy sees unnamed arrays. {NEEDS_KEYS}")
    log = logging.getLogger("flwr")  # which `flwr run --stream` shows
    recording = LiveRecording(path, as_rule(server or rule), resume, policy, log)
    # The methods are replaced on the object itself, so that a subclass's own loop passes through them too.
    (LegacyHooks if is_legacy else MessageHooks)(strategy, recording, None if keys is None else list(keys))
    return strategy
