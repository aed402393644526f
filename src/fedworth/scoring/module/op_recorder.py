"""Recording the torch calls that a module makes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    given: list[int]  # the tensors' ids
    made: list[Size]


class OpRecorder(TorchFunctionMode):
    """Lists each torch call that gives a tensor. It sees nothing inside a scripted module."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := [tensor.shape for tensor in tensors_in(result)]:
            self.calls.append(Call(list(map(id, tensors_in([args, kwargs]))), made))
        return result


def tensors_in(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from tensors_in(item)
