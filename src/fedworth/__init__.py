"""What each member's data was worth to a federation, and what to pay for it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedworth.errors import FedworthError
    from fedworth.estimators import Game, shapley
    from fedworth.payouts import Payout, pay
    from fedworth.policy import Policy
    from fedworth.predictions.valuing import value_predictions
    from fedworth.progress import show_progress
    from fedworth.results import Result
    from fedworth.run import Recorder, Run
    from fedworth.valuation import value
    from fedworth.verification import verify

__all__ = [
    "FedworthError",
    "Game",
    "Payout",
    "Policy",
    "Recorder",
    "Result",
    "Run",
    "pay",
    "shapley",
    "show_progress",
    "value",
    "value_predictions",
    "verify",
]

# Names load on first use, so that `--help` and `pay` never wait for torch.
_MODULES = {
    "FedworthError": "errors",
    "Game": "estimators",
    "Payout": "payouts",
    "Policy": "policy",
    "Recorder": "run",
    "Result": "results",
    "Run": "run",
    "pay": "payouts",
    "shapley": "estimators",
    "show_progress": "progress",
    "value": "valuation",
    "value_predictions": "predictions.valuing",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in ("crowd", "simulation"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
