"""Sending messages to nodes that may leave."""

import math
from typing import Any

from flwr.app import Message
from flwr.serverapp.strategy.strategy_utils import send_and_receive


def exchange(grid: Any, messages: list[Message], timeout: float | None) -> list[Message]:
    """The replies that came in time, with an error for each message to a node that has left.

    The grid's own `send_and_receive` would wait for such a node, for ever if there is no timeout.
    """
    return list(send_and_receive(grid, messages, math.inf if timeout is None else timeout))
