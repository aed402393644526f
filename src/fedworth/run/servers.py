"""What a server does with the clients' mean update.

The adaptive rules are Algorithm 2 of Reddi et al., "Adaptive Federated Optimization" (2021).
The defaults are those of Flower's Message API.
"""

from abc import abstractmethod
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, ValidationError
from torch import Tensor

from fedworth.errors import FedworthError, choose
from fedworth.files import Record

Memory = tuple[Tensor, ...]  # a server's state; each part has the shape of the update
_Positive = Annotated[float, Field(gt=0)]
_Decay = Annotated[float, Field(ge=0, lt=1)]


class ServerRule(Record):
    """Every rule works number by number, so on one tensor or on many coalitions' at once."""

    name: str

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            first, known = error.errors()[0], [name for name in type(self).model_fields if name != "name"]
            raise FedworthError(
                f"{type(self).__name__} cannot have {first['loc'][0]}={first['input']!r}: {first['msg']}. "
                f"Its settings are: {', '.join(known) or 'none'}."
            ) from error

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self if name != "name")
        return type(self).__name__ + (f"({settings})" if settings else "")

    @property
    def is_plain(self) -> bool:
        """Whether the step is the mean update itself."""
        return False

    @property
    def is_linear(self) -> bool:
        """Whether a step is a weighted sum of the mean updates so far."""
        return self.is_plain

    @property
    def has_memory(self) -> bool:
        """Whether a step depends on earlier rounds."""
        return not self.is_plain

    def step(self, mean_update: Tensor, state: Memory | None, count: int | Tensor) -> tuple[Tensor, Memory]:
        """What to add to the global model, and the new state. No argument is changed.

        `state` is None for a fresh server, which is the same as zeros. `count` is how many steps it
        has taken, plus `Round.skipped`. A round with no replies takes no step.
        """
        state = self.remember(mean_update, state)
        return self.move(state, count), state

    @abstractmethod
    def remember(self, update: Tensor, state: Memory | None) -> Memory:
        """The state after seeing `update`."""

    @abstractmethod
    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        """The step that a state calls for."""


class FedAvg(ServerRule):
    """step = Δ"""

    name: Literal["fedavg"] = "fedavg"

    @property
    def is_plain(self) -> bool:
        return True

    def remember(self, update: Tensor, state: Memory | None) -> Memory:
        return (update,)

    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        return state[0]


class FedAvgM(ServerRule):
    """m = momentum·m + Δ, and step = rate·m (Hsu, Qi and Brown, 2019)."""

    name: Literal["fedavgm"] = "fedavgm"
    rate: _Positive = 1.0
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def is_plain(self) -> bool:
        return self.rate == 1 and self.momentum == 0

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def has_memory(self) -> bool:
        return self.momentum > 0

    def remember(self, update: Tensor, state: Memory | None) -> Memory:
        return (update.add(state[0], alpha=self.momentum) if state else update,)

    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        return self.rate * state[0]


class Adaptive(ServerRule):
    """m = β₁·m + (1 − β₁)·Δ, and step = rate·m / (√v + τ). The rules differ in how v follows Δ²."""

    rate: _Positive = 0.1
    beta_1: _Decay = 0.9
    tau: _Positive = 1e-3

    def remember(self, update: Tensor, state: Memory | None) -> Memory:
        mean, variance = state or (torch.zeros_like(update),) * 2
        return (self.beta_1 * mean + (1 - self.beta_1) * update, self.variance(variance, update.square()))

    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        return self.rate * state[0] / (state[1].sqrt() + self.tau)

    @abstractmethod
    def variance(self, variance: Tensor, square: Tensor) -> Tensor:
        """The new v."""


class FedAdagrad(Adaptive):
    """v = v + Δ²"""

    name: Literal["fedadagrad"] = "fedadagrad"
    beta_1: _Decay = 0.0

    def variance(self, variance: Tensor, square: Tensor) -> Tensor:
        return variance + square


class FedYogi(Adaptive):
    """v = v − (1 − β₂)·Δ²·sign(v − Δ²)"""

    name: Literal["fedyogi"] = "fedyogi"
    rate: _Positive = 0.01
    beta_2: _Decay = 0.99

    def variance(self, variance: Tensor, square: Tensor) -> Tensor:
        return variance - (1 - self.beta_2) * square * (variance - square).sign()


class FedAdam(Adaptive):
    """v = β₂·v + (1 − β₂)·Δ²

    In step t = 1, 2, ..., Flower multiplies the rate by √(1 − β₂ᵗ⁺¹) / (1 − β₁ᵗ⁺¹), and
    torch.optim.Adam divides m by 1 − β₁ᵗ and v by 1 − β₂ᵗ. Reddi et al. correct nothing.
    """

    name: Literal["fedadam"] = "fedadam"
    beta_2: _Decay = 0.99
    correction: Literal["flower", "torch", "none"] = "flower"

    def variance(self, variance: Tensor, square: Tensor) -> Tensor:
        return self.beta_2 * variance + (1 - self.beta_2) * square

    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        if self.correction == "none":
            return super().move(state, count)
        mean, variance = state
        power = torch.as_tensor(count, dtype=torch.float64).clamp(min=0)
        power = power + (2 if self.correction == "flower" else 1)
        first, second = ((1 - beta**power).to(mean) for beta in (self.beta_1, self.beta_2))
        if self.correction == "flower":
            return super().move(state, count) * (second.sqrt() / first)
        return super().move((mean / first, variance / second), count)


class Other(ServerRule):
    """Any rule but these: a median, clipping, added noise. Nothing checks it, and it cannot be replayed."""

    name: Literal["other"] = "other"

    def remember(self, update: Tensor, state: Memory | None) -> Memory:
        return ()

    def move(self, state: Memory, count: int | Tensor) -> Tensor:
        raise FedworthError("The server rule `other` stands for an unknown one, so no step follows from it.")


AnyRule = Annotated[FedAvg | FedAvgM | FedAdam | FedYogi | FedAdagrad | Other, Field(discriminator="name")]
SERVERS: dict[str, type[ServerRule]] = {
    rule.__name__.lower(): rule for rule in (FedAvg, FedAvgM, FedAdam, FedYogi, FedAdagrad, Other)
}


def as_rule(given: ServerRule | str) -> ServerRule:
    """A rule, or one as typed or printed: `fedadam`, `fedavgm,momentum=0.9`, `FedAvgM(momentum=0.9)`."""
    if isinstance(given, ServerRule):
        return _built_in(given)
    name, *settings = str(given).translate(str.maketrans("(),:", "    ")).split() or [""]
    pairs = (setting.partition("=") for setting in settings)
    return choose("server rule", name, SERVERS)(**{key.replace("-", "_"): value for key, _, value in pairs})


def _built_in(rule: ServerRule) -> ServerRule:
    """A run stores only a rule's name and settings, so a subclass must compute as its parent does."""
    kind = type(rule)
    parent = next((known for known in SERVERS.values() if isinstance(rule, known)), None)
    if parent is None or any(
        getattr(kind, method, None) is not getattr(parent, method, None)
        for method in ("step", "remember", "move", "variance")
    ):
        raise FedworthError(
            f"{kind.__name__} is a server rule of your own, which a run cannot store. Record with "
            'server="other", and add solo runs to value it by.'
        )
    built_in: ServerRule = parent(
        **{name: getattr(rule, name) for name in parent.model_fields if name != "name"}
    )
    return built_in
