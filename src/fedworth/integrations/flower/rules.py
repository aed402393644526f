"""Which server rule a Flower strategy follows. Both of Flower's APIs use the same names."""

from collections.abc import Iterator
from typing import Any

from fedworth.integrations.live import NOISY, ROBUST, NoReplay, unsupported
from fedworth.run import servers

# By the start of the class's name.
_NO_REPLAY = {
    "Krum": ROBUST,
    "MultiKrum": ROBUST,
    "Bulyan": ROBUST,
    "FedMedian": ROBUST,
    "FedTrimmedAvg": ROBUST,
    "DifferentialPrivacy": NOISY,
    "DPFedAvg": NOISY,
    "QFedAvg": "its step depends on the clients' losses, which a coalition would have changed",
}
_REFUSED = {
    "FedXgb": "its models are trees, not tensors",
    "FedAvgAndroid": "its arrays are raw bytes with no shape",
}


def is_legacy(strategy: Any) -> bool:
    return hasattr(strategy, "aggregate_fit")


def layers(strategy: Any) -> Iterator[Any]:
    """The strategy, then those that it wraps."""
    while hasattr(type(strategy), "aggregate_evaluate"):
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def setting(strategy: Any, name: str, default: Any = None) -> Any:
    return next((getattr(layer, name) for layer in layers(strategy) if hasattr(layer, name)), default)


def rule_of(strategy: Any) -> servers.ServerRule:
    """The rule of the nearest Flower class. A strategy written from scratch is taken for FedAvg."""
    rule: servers.ServerRule = servers.FedAvg()
    for layer in layers(strategy):
        names = _flower_classes(layer)
        if refused := _listed(names, _REFUSED):
            raise unsupported(*refused[0])
        if "FedAvgM" in names:
            rule = servers.FedAvgM(rate=layer.server_learning_rate, momentum=layer.server_momentum)
        elif "FedAdagrad" in names:
            rule = servers.FedAdagrad(rate=layer.eta, beta_1=layer.beta_1, tau=layer.tau)
        elif "FedAdam" in names or "FedYogi" in names:
            kind = servers.FedAdam if "FedAdam" in names else servers.FedYogi
            rule = kind(rate=layer.eta, beta_1=layer.beta_1, beta_2=layer.beta_2, tau=layer.tau)
    return rule


def obstacles_in(strategy: Any, inner: bool = True) -> list[NoReplay]:
    """What keeps it from being replayed, with or without the strategies that it wraps."""
    found = list(layers(strategy))[: None if inner else 1]
    return [NoReplay(*pair) for layer in found for pair in _listed(_flower_classes(layer), _NO_REPLAY)]


def _flower_classes(layer: Any) -> list[str]:
    return [kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("flwr.")]


def _listed(names: list[str], reasons: dict[str, str]) -> list[tuple[str, str]]:
    return [(name, reason) for name in names for start, reason in reasons.items() if name.startswith(start)]
