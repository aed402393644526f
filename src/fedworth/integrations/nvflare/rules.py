"""Which server rule the controllers and components of an NVFlare job follow."""

from collections.abc import Iterable
from typing import Any

import torch

from fedworth.integrations.live import RELAY, SECRET, unsupported
from fedworth.run import servers

_REFUSED = {
    "Cyclic": RELAY,
    "CyclicController": RELAY,
    "CyclicServerController": RELAY,
    "SwarmServerController": RELAY,
    "HEInTimeAccumulateWeightedAggregator": SECRET,
    "HEModelShareableGenerator": SECRET,
    "FedCEModelAggregator": "it weights each client by comparing it with the others",
    "FedOpt": "that controller never shows its new model to a component, as FedOptRecipe does",
}
_EXTRAS = (
    "weight_decay",
    "dampening",
    "nesterov",
    "amsgrad",
    "maximize",
    "lr_decay",
    "initial_accumulator_value",
)


def rule_of(parts: Iterable[Any]) -> servers.ServerRule:
    rule: servers.ServerRule = servers.FedAvg()
    for part in parts:
        for name in (kind.__name__ for kind in type(part).__mro__ if kind.__module__.startswith("nvflare.")):
            if name in _REFUSED:
                raise unsupported(name, _REFUSED[name])
            if name == "PTFedOptModelShareableGenerator":
                if part.lr_scheduler_args:
                    raise unsupported("lr_scheduler_args", "a run has one server learning rate")
                rule = _optimizer_rule(part.optimizer_args)
    return rule


def _optimizer_rule(config: dict[str, Any]) -> servers.ServerRule:
    path = str(config.get("path") or config.get("class_path") or config.get("name"))
    name = path.rpartition(".")[2]
    if name not in ("SGD", "Adam", "Adagrad") or not path.startswith("torch.optim."):
        raise unsupported(path, "of torch's optimisers, only SGD, Adam and Adagrad are recorded")
    given = getattr(torch.optim, name)(**config.get("args", {}) | {"params": [torch.zeros(1)]}).defaults
    for extra in _EXTRAS:
        if given.get(extra):
            raise unsupported(f"{name} with {extra}", "no recorded rule has that setting")
    if name == "SGD":
        return servers.FedAvgM(rate=given["lr"], momentum=given["momentum"])
    if name == "Adagrad":
        return servers.FedAdagrad(rate=given["lr"], tau=given["eps"])
    beta_1, beta_2 = given["betas"]
    return servers.FedAdam(
        rate=given["lr"], beta_1=beta_1, beta_2=beta_2, tau=given["eps"], correction="torch"
    )
