"""Which server rule a Flower strategy follows. Both of Flower's APIs use the same names."""

from collections.abc import Iterator
from typing import Any

from fedworth.integrations.live import NOISY, RELAY, ROBUST, unsupported
from fedworth.run import servers

_REFUSED = {  # by the start of the class's name
    "Krum": ROBUST,
    "MultiKrum": ROBUST,
    "Bulyan": ROBUST,
    "FedMedian": ROBUST,
    "FedTrimmedAvg": ROBUST,
    "DifferentialPrivacy": NOISY,
    "DPFedAvg": NOISY,
    "QFedAvg": "its step depends on the clients' losses, which a coalition would have changed",
    "FedXgbCyclic": RELAY,
    "FedXgb": "its models are trees, not tensors",
    "FedAvgAndroid": "its arrays are raw bytes with no shape",
}


def layers(strategy: Any) -> Iterator[Any]:
    """The strategy, then those that it wraps."""
    while hasattr(strategy, "aggregate_evaluate"):
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def setting(strategy: Any, name: str, default: Any = None) -> Any:
    return next((getattr(layer, name) for layer in layers(strategy) if hasattr(layer, name)), default)


def rule_of(strategy: Any) -> servers.ServerRule:
    """The rule of the nearest Flower class. A strategy written from scratch is taken for FedAvg."""
    rule: servers.ServerRule = servers.FedAvg()
    for layer in layers(strategy):
        names = [kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("flwr.")]
        for name in names:
            for start, reason in _REFUSED.items():
                if name.startswith(start):
                    raise unsupported(name, reason)
        if "FedAvgM" in names:
            rule = servers.FedAvgM(rate=layer.server_learning_rate, momentum=layer.server_momentum)
        elif "FedAdagrad" in names:
            rule = servers.FedAdagrad(rate=layer.eta, beta_1=layer.beta_1, tau=layer.tau)
        elif "FedAdam" in names or "FedYogi" in names:
            kind = servers.FedAdam if "FedAdam" in names else servers.FedYogi
            rule = kind(rate=layer.eta, beta_1=layer.beta_1, beta_2=layer.beta_2, tau=layer.tau)
    return rule
