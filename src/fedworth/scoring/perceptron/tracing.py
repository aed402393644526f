"""Finding out whether a module computes a perceptron, by watching it run.

Classes and attribute names prove nothing: a `forward` or a hook can do anything. So every torch
call is seen, on every test batch, and one that is not understood rules the module out.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedworth.scoring.inputs import Inputs
from fedworth.scoring.module.op_recorder import tensors_in


def _spellings(names: str) -> set[Any]:
    """Each name as a function and as a method, plain and in place."""
    homes, endings = (torch, functional, Tensor), ("", "_")
    return {
        getattr(home, name + end, None) for name in names.split() for home in homes for end in endings
    } - {None}


_RELU = _spellings("relu")
_ELEMENTWISE = _spellings(
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu sigmoid silu "
    "softplus softsign tanh"
)
_SOFTMAX = _spellings("softmax log_softmax")
_RESHAPING = _spellings("clone contiguous detach flatten float reshape squeeze to view")
_METADATA = _spellings("dim numel size __len__") | {
    getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "ndim", "shape")
}


@dataclass(frozen=True)
class Linear:
    weight: str
    bias: str | None

    @property
    def tensors(self) -> list[str]:
        return [self.weight, self.bias] if self.bias else [self.weight]


@dataclass(frozen=True)
class Activation:
    """A call that treats [models, units, rows] as it would treat each [rows, units]."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, values: Tensor) -> Tensor:
        return self.function(values, *self.arguments, **dict(self.keywords))


RELU = Activation(torch.relu_)


@dataclass(frozen=True)
class Perceptron:
    features: list[Tensor]  # what the first layer was given, for each batch
    takes_raw_inputs: bool  # the features are the inputs, reshaped at most
    first: Linear
    rest: list[Linear | Activation]

    def relu_layers(self) -> list[Linear] | None:
        """The layers, if there is a ReLU between each two and nothing else before the last."""
        layers = [step for step in (self.first, *self.rest) if isinstance(step, Linear)]
        expected = [step for layer in layers[1:] for step in (RELU, layer)]
        return layers if self.rest[: len(expected)] == expected else None

    def tensors(self, start: int = 0) -> list[str]:
        """The tensors of the layers from `start` on."""
        layers = [step for step in (self.first, *self.rest) if isinstance(step, Linear)]
        return [key for layer in layers[start:] for key in layer.tensors]


def apply_stacked(
    steps: Iterable[Linear | Activation], values: Tensor, stacks: Mapping[str, Tensor]
) -> Tensor:
    """Take [models, units, rows] through each model's own layers."""
    for step in steps:
        if isinstance(step, Activation):
            values = step(values)
        elif step.bias:
            values = torch.baddbmm(stacks[step.bias][:, :, None], stacks[step.weight], values)
        else:
            values = torch.bmm(stacks[step.weight], values)
    return values


def trace_perceptron(
    forward: Callable[[Inputs], Tensor],
    tensors: Mapping[str, Tensor],
    batches: Iterable[Inputs],
    varying: Collection[str],
) -> Perceptron | None:
    """The layers that `forward` applies, if it is a perceptron in those of its `tensors` that are `varying`.

    Anything may happen before the first of those is touched, since that is the same for every model.
    """
    names = {id(tensors[key]): key for key in [*tensors, *varying]}
    features, chains, raw = [], [], True
    for batch in batches:
        rows = len(next(iter(batch)))
        tracer = _Tracer(names, set(varying), rows)
        with torch.no_grad(), tracer:
            outputs = forward(batch)
        if not tracer.understood or tracer.features is None or outputs is not tracer.current:
            return None
        inputs = next(iter(batch)).reshape(rows, -1)
        raw &= tracer.only_reshaped and tracer.features.equal(inputs)
        # The module was given a copy, which need not be kept.
        features.append(inputs if raw and inputs.dtype == tracer.features.dtype else tracer.features)
        chains.append(tracer.steps)
    first, *rest = chains[0]
    if not isinstance(first, Linear) or any(chain != chains[0] for chain in chains):
        return None
    return Perceptron(features, raw, first, rest)


class _Tracer(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str], varying: set[str], rows: int) -> None:
        super().__init__()
        self._names, self._varying, self._rows = names, varying, rows
        self.understood = self.only_reshaped = True
        self.features: Tensor | None = None
        self.current: Tensor | None = None  # the one tensor that the next call may use
        self.steps: list[Linear | Activation] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = list(tensors_in([args, kwargs]))
        started = self.current is not None or any(self._names.get(id(t)) in self._varying for t in tensors)
        if started and self.understood and func not in _METADATA:
            self.understood = self._follow(func, args, kwargs, tensors, result)
            self.current = result
        self.only_reshaped &= started or func in _METADATA or func in _RESHAPING
        return result

    def _follow(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], result: Any
    ) -> bool:
        if not args or not tensors or args[0] is not tensors[0] or type(result) is not Tensor:
            return False
        given = tensors[0]
        if result.dtype != given.dtype or result.shape[:1] != (self._rows,) or result.ndim > 2:
            return False
        if self.current is None:
            if func is not functional.linear or id(given) in self._names:
                return False
            self.features = given
        elif given is not self.current:
            return False
        if func is functional.linear and result.ndim == 2:
            return (
                self._follow_linear(given, *(self._names.get(id(t), "") for t in tensors[1:]))
                and len(args) > 1
            )
        if len(tensors) > 1 or result.numel() != given.numel():
            return False
        if func in _RELU:
            self.steps.append(RELU)
        elif func in _ELEMENTWISE:
            self.steps.append(Activation(func, args[1:], tuple(kwargs.items())))
        elif func in _SOFTMAX and given.ndim == 2 and (args[1] if args[1:] else kwargs.get("dim")) in (1, -1):
            self.steps.append(
                Activation(torch.log_softmax if "log" in func.__name__ else torch.softmax, (1,))
            )
        else:
            return func in _RESHAPING or (func is functional.dropout and kwargs.get("training") is False)
        return True

    def _follow_linear(self, given: Tensor, weight: str, bias: str | None = None) -> bool:
        self.steps.append(Linear(weight, bias))
        return given.ndim == 2 and "" not in (weight, bias)
