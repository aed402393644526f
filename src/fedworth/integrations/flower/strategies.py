"""The entry point."""

import logging
from collections.abc import Iterable
from typing import Any

from fedworth.errors import FedworthError, whole_number
from fedworth.files import PathLike
from fedworth.integrations.flower.apis import NEEDS_KEYS
from fedworth.integrations.flower.caller import check_client_state
from fedworth.integrations.flower.hooks import Hooks, SoloTerms
from fedworth.integrations.flower.rules import is_legacy, obstacles_in, rule_of
from fedworth.integrations.live import LiveRecording, rule_to_record
from fedworth.policy import PolicyChoice
from fedworth.run.servers import ServerRule, as_rule


def record[Strategy](
    strategy: Strategy,
    path: PathLike,
    *,
    solo: bool = False,
    reveal_solo_models: bool = False,
    keys: Iterable[str] | None = None,
    resume: bool = False,
    server: ServerRule | str | None = None,
    policy: PolicyChoice = None,
    columns: Iterable[Any] | None = None,
    classes: Iterable[Any] | None = None,
    num_rounds: int | None = None,
) -> Strategy:
    """Have a strategy record each round. It trains as before.

    Args:
        strategy: Of either API. If one wraps another, the outermost.
        path: The run's folder on the server.
        solo: Have each client train alone before it sees a global model. Any rule can then be valued.
        reveal_solo_models: The members' consent to that, under a privacy wrapper or SecAgg+.
        keys: Names for arrays that are only numbered, as all are in `flwr.server.strategy`.
        resume: Continue the run, and any solo runs that were cut short.
        server: The rule of a strategy of your own. Flower's are recognised.
        policy: The one agreed before training, its file or its hash.
        columns: The names of the model's inputs, in order.
        classes: The names of its outputs, in order.
        num_rounds: How long the federation will train, for solo runs in a loop of your own.

    Returns:
        The same strategy.

    Example:
        >>> from flwr.serverapp.strategy import FedMedian
        >>> strategy = record(FedMedian(), "run", solo=True)
    """
    if (not is_legacy(strategy) and not hasattr(strategy, "aggregate_train")) or isinstance(strategy, type):
        raise FedworthError(f"Expected a Flower strategy, such as FedAvg(), not {strategy!r}.")
    inner = as_rule(server or rule_of(strategy))
    rule = rule_to_record(rule_of(strategy), obstacles_in(strategy), server, solo, reveal_solo_models)
    if is_legacy(strategy) and keys is None:
        raise FedworthError(f"A strategy from flwr.server.strategy sees unnamed arrays. {NEEDS_KEYS}")
    if solo:
        check_client_state()
    rounds = None if num_rounds is None else whole_number("num_rounds", num_rounds, 1)
    log = logging.getLogger("flwr")  # which `flwr run --stream` shows
    recording = LiveRecording(path, rule, resume, policy, log, solo=solo, columns=columns, classes=classes)
    Hooks(
        strategy,
        recording,
        None if keys is None else list(keys),
        SoloTerms(inner, rounds, reveal_solo_models),
    )
    return strategy
