"""What the controllers, components and filters of an NVFlare job mean for valuing it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fedworth.errors import FedworthError
from fedworth.integrations.live import NOISY, RELAY, NoReplay, unsupported
from fedworth.run import servers

SCAFFOLD = NoReplay("Scaffold", "each update carries the other clients' gradients")
FILTERED = "the clients start from another model than the server's"

_TREES = "its model is a set of trees, and not of tensors"
_ENCRYPTED = "under homomorphic encryption the server can read no model"
_REFUSED = {
    **dict.fromkeys(["Cyclic", "CyclicController", "CyclicServerController", "SwarmServerController"], RELAY),
    **dict.fromkeys(["HEInTimeAccumulateWeightedAggregator", "HEModelShareableGenerator"], _ENCRYPTED),
    **dict.fromkeys(["XGBBaggingAggregator", "XGBFedController", "XGBController"], _TREES),
    "SVMAssembler": "its clients send support vectors, and not a model of a fixed shape",
    "KMeansAssembler": "its server finds the first centres from the clients', so no initial model exists",
    "ScatterAndGatherScaffold": "it sends several models in one message, which ScaffoldRecipe does not",
}
_NO_REPLAY = {
    "Scaffold": SCAFFOLD.reason,
    "FedCEModelAggregator": "it weights each client by comparing it with the others",
    "FedAvgLR": "its clients send gradients and Hessians, and not models",
}
_OUTGOING = {"ModelQuantizer": FILTERED, "SVTPrivacy": NOISY, "PercentilePrivacy": NOISY}
_EXTRAS = (
    "weight_decay",
    "dampening",
    "nesterov",
    "amsgrad",
    "maximize",
    "lr_decay",
    "initial_accumulator_value",
)


def kinds(part: Any) -> list[str]:
    """NVFlare's own classes among the part's. Importing them would need XGBoost, TenSEAL and more."""
    return [kind.__name__ for kind in type(part).__mro__ if kind.__module__.startswith("nvflare.")]


def may_train(part: Any) -> bool:
    """Whether it is a controller of rounds, or one of the user's own."""
    names = kinds(part)
    is_own = "Controller" in names and not type(part).__module__.startswith(("nvflare.", "fedworth."))
    return is_own or "BaseFedAvg" in names or "ScatterAndGather" in names


def survey(parts: Iterable[Any], outgoing: Iterable[Any] = ()) -> tuple[servers.ServerRule, list[NoReplay]]:
    """The server's rule, and what keeps it from being replayed. `outgoing` filter its training tasks."""
    parts = [each for part in parts for each in (part, getattr(part, "aggregator", None))]
    rule: servers.ServerRule = servers.FedAvg()
    obstacles = [NoReplay(n, _OUTGOING[n]) for part in outgoing for n in kinds(part) if n in _OUTGOING]
    for part in parts:
        names = kinds(part)
        for name in names:
            if name in _REFUSED:
                raise unsupported(name, _REFUSED[name])
        obstacles += [NoReplay(name, _NO_REPLAY[name]) for name in names if name in _NO_REPLAY]
        if "InTimeAccumulateWeightedAggregator" in names and not part._weigh_by_local_iter:
            obstacles.append(NoReplay("weigh_by_local_iter=False", "the server then takes no weighted mean"))
        if "PTFedOptModelShareableGenerator" in names or "FedOpt" in names:
            found = list(_optimizer_obstacles(part))
            rule, obstacles = rule if found else _optimizer_rule(part), obstacles + found
    controllers = [part for part in parts if "Controller" in kinds(part)]
    if controllers and not any(map(may_train, controllers)):
        names = [type(controller).__name__ for controller in controllers]
        raise FedworthError(f"This job has no rounds of training to record. It runs {', '.join(names)}.")
    return rule, obstacles


def optimised_module(controller: Any) -> torch.nn.Module | None:
    """FedOpt steps a module of its own, whatever model the clients were sent."""
    generator = getattr(controller, "shareable_gen", None)
    module = getattr(generator, "model", None) or getattr(controller, "torch_model", None)
    return module if isinstance(module, torch.nn.Module) else None


def _optimizer(part: Any) -> tuple[str, dict[str, Any] | None]:
    """Its name, and its settings if a rule stands for it."""
    config = part.optimizer_args
    path = str(config.get("path") or config.get("class_path") or config.get("name"))
    name = path.rpartition(".")[2]
    if name not in ("SGD", "Adam", "Adagrad") or not path.startswith("torch.optim."):
        return path, None
    return name, getattr(torch.optim, name)(**config.get("args", {}) | {"params": [torch.zeros(1)]}).defaults


def _optimizer_obstacles(part: Any) -> Iterator[NoReplay]:
    if part.lr_scheduler_args:
        yield NoReplay("lr_scheduler_args", "a recorded rule has one server learning rate")
    name, given = _optimizer(part)
    if given is None:
        yield NoReplay(name, "of torch's optimisers, only SGD, Adam and Adagrad are recorded rules")
    for extra in filter((given or {}).get, _EXTRAS):
        yield NoReplay(f"{name} with {extra}", "no recorded rule has that setting")


def _optimizer_rule(part: Any) -> servers.ServerRule:
    name, given = _optimizer(part)
    assert given
    if name == "SGD":
        return servers.FedAvgM(rate=given["lr"], momentum=given["momentum"])
    if name == "Adagrad":
        return servers.FedAdagrad(rate=given["lr"], tau=given["eps"])
    beta_1, beta_2 = given["betas"]
    return servers.FedAdam(
        rate=given["lr"], beta_1=beta_1, beta_2=beta_2, tau=given["eps"], correction="torch"
    )
