"""Recording a Flower federation, and scoring at its sites. docs/flower.md shows how."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedworth.errors import refusing

with refusing("Recording Flower needs the extra `flower`, as in pip install '.[flower]'", ImportError):
    from fedworth.integrations.flower.mods import allow_solo, declare_name

if TYPE_CHECKING:
    from fedworth.integrations.flower.sites import value_at_sites
    from fedworth.integrations.flower.strategies import record

__all__ = ["allow_solo", "declare_name", "record", "value_at_sites"]

# The server's half loads on first use, so that a member's machine needs no torch.
_MODULES = {"record": "strategies", "value_at_sites": "sites"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
