"""Local training: its settings, and the plain trainer that serves any model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import torch
from torch import Tensor, nn

from fedworth.errors import FedworthError, choose, refusing, whole_number
from fedworth.run.arithmetic import seeded
from fedworth.run.servers import Other, as_rule
from fedworth.run.states import State, full_precision
from fedworth.scoring.module.network import private_copy
from fedworth.simulation.datasets import Examples

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Training:
    """The defaults are the paper's."""

    rounds: int = 10
    epochs: int = 10  # in each round
    batch: int = 64
    rate: float = 0.01
    optimizer: str = "sgd"  # or "adam"; either starts afresh in each round
    momentum: float = 0.0
    proximal: float = 0.0  # FedProx's μ
    turnout: float = 1.0  # the chance that a client takes part in a round
    server: str = "fedavg"  # or a rule with its settings, such as "fedadam,rate=0.01"

    def __post_init__(self) -> None:
        for name in ("rounds", "epochs", "batch"):
            whole_number(f"`{name}`", getattr(self, name), least=1)
        object.__setattr__(
            self, "optimizer", choose("optimizer", self.optimizer, {"sgd": "sgd", "adam": "adam"})
        )
        if isinstance(rule := as_rule(self.server), Other):
            raise FedworthError(
                "A simulation needs a server rule that it can follow, and `other` names none."
            )
        object.__setattr__(self, "server", str(rule))
        ranges: dict[str, tuple[str, Callable[[float], bool]]] = {
            "rate": ("above 0", lambda x: 0 < x < math.inf),
            "momentum": ("from 0 to below 1", lambda x: 0 <= x < 1),
            "proximal": ("0 or more", lambda x: 0 <= x < math.inf),
            "turnout": ("above 0 and at most 1", lambda x: 0 < x <= 1),
        }
        for name, (allowed, holds) in ranges.items():
            setting = getattr(self, name)
            if not isinstance(setting, Real) or not holds(float(setting)):
                raise FedworthError(f"`{name}` must be {allowed}, not {setting!r}.")
        if self.optimizer == "adam" and self.momentum:
            raise FedworthError("`momentum` is a setting of SGD. Adam has its own.")

    @property
    def is_plain_sgd(self) -> bool:
        return (self.optimizer, self.momentum, self.proximal) == ("sgd", 0, 0)


@dataclass(frozen=True)
class Job:
    """Models that all train on the same minibatches."""

    models: State  # stacked along the first dimension
    order: Tensor  # [epochs, rows]: rows of the federation's data, in the order to see them
    seed: int  # for dropout and the like

    def __len__(self) -> int:
        return len(next(iter(self.models.values())))


class Trainer(ABC):
    name: str
    models_at_once = 1  # how many it takes to keep the trainer busy

    @abstractmethod
    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        """Each job's models after training, stacked, on the device that they came on."""


class PlainTrainer(Trainer):
    """One model at a time, through the user's own module."""

    name = "plain"

    def __init__(self, module: nn.Module, data: Examples, training: Training, loss: Loss) -> None:
        self._module, self._data, self._training, self._loss = module.train(), data, training, loss
        self._device = data[0].device

    def train(self, jobs: Sequence[Job]) -> Iterator[State]:
        for job in jobs:
            trained = {key: torch.empty_like(stack) for key, stack in job.models.items()}
            for index in range(len(job)):
                self._module.load_state_dict({key: stack[index] for key, stack in job.models.items()})
                with full_precision(), seeded(self._device, job.seed), refusing("Training failed", Exception):
                    order = self._trainable(job.order)
                    descend(self._module.parameters(), self._batch_loss, self._data, order, self._training)
                for key, tensor in self._module.state_dict().items():
                    trained[key][index] = tensor
            yield trained

    def _trainable(self, order: Tensor) -> Tensor:
        rows = order.shape[1]
        lone_last_row = rows > 1 and rows % self._training.batch == 1
        return order[:, :-1] if lone_last_row and self._needs_two_rows else order

    @cached_property
    def _needs_two_rows(self) -> bool:
        """BatchNorm cannot train on a single value for each channel."""
        try:
            with seeded(self._device, 0), torch.no_grad():
                private_copy(self._module)(self._data[0][:1].clone())
        except ValueError:
            return True
        return False

    def _batch_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self._loss(self._module(inputs), labels)


@torch.enable_grad()
def descend(
    parameters: Iterable[Tensor], loss: Loss, data: Examples, order: Tensor, training: Training
) -> None:
    """Minibatch descent on `loss(inputs, labels)`, in place."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    starts = [parameter.detach().clone() for parameter in trained] if training.proximal else []
    optimizer = (
        torch.optim.Adam(trained, training.rate, fused=True)
        if training.optimizer == "adam"
        else torch.optim.SGD(trained, training.rate, training.momentum, fused=True)
    )
    inputs, labels = data
    for epoch in order.to(inputs.device):
        for rows in epoch.split(training.batch) if len(epoch) else ():
            optimizer.zero_grad()
            loss(inputs[rows], labels[rows]).backward()
            # The gradient of FedProx's μ/2·‖w − start‖² (Li et al. 2020).
            for parameter, start in zip(trained, starts, strict=False):
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach() - start, alpha=training.proximal)
            optimizer.step()
