"""One batch of inputs, and how a module is called with it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fedworth.errors import FedworthError


@dataclass(frozen=True)
class Inputs:
    positional: tuple[Tensor, ...] = ()
    named: Mapping[str, Tensor] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self.positional, *self.named.values()])

    @property
    def rows(self) -> int:
        return len(next(iter(self)))

    def holding(self, tensors: list[Tensor]) -> "Inputs":
        """The same arguments, with other tensors."""
        count = len(self.positional)
        return Inputs(tuple(tensors[:count]), dict(zip(self.named, tensors[count:], strict=True)))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return self.holding([function(tensor) for tensor in self])

    def first(self, rows: int) -> "Inputs":
        return self.map(lambda tensor: tensor[:rows])

    def split(self, rows: int) -> list["Inputs"]:
        return [
            self.holding(list(parts)) for parts in zip(*(tensor.split(rows) for tensor in self), strict=True)
        ]

    def feed(self, module: nn.Module) -> Tensor:
        """The module's outputs. Named inputs go by name where its `forward` has those names."""
        if not self.named:
            return _outputs(module(*self.positional))
        parameters = inspect.signature(module.forward).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return _outputs(module(**self.named))
        if known := {name: tensor for name, tensor in self.named.items() if name in parameters}:
            return _outputs(module(**known))
        try:
            return _outputs(module(dict(self.named)))
        except (AttributeError, TypeError):
            if len(self.named) > 1:
                raise
        return _outputs(module(*self.named.values()))  # it wants the one tensor, not the dict


def _outputs(returned: Any) -> Tensor:
    outputs = (
        returned.get("logits") if isinstance(returned, Mapping) else getattr(returned, "logits", returned)
    )
    outputs = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
    if not isinstance(outputs, Tensor):
        raise FedworthError(
            f"The model must return a tensor, or something with `logits`, not this {type(returned).__name__}."
        )
    return outputs
