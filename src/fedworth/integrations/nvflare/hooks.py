"""Watching a controller where NVFlare has no event."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from fedworth.integrations.nvflare.fedworth_restart import SOLO


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Have calls of this one object's method go to `hook`, with the method as its first argument."""
    if method := getattr(owner, name, None):
        setattr(owner, name, update_wrapper(partial(hook, method), method))


def drop_late_solo(process: Callable[..., None], *given: Any, **named: Any) -> None:
    """A controller would take a solo run's reply that timed out for a part of its round."""
    if not (named["result"] if "result" in named else given[3]).get_cookie(SOLO):
        process(*given, **named)
