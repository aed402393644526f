"""Splitting a forward pass into what training changed and what it did not, by watching it run.

Every torch call is seen. One that is given a trained tensor, or anything made from one, is a step of the
top. What those steps take from the rest are the activations, which are the same for every coalition.
"""

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedworth.scoring.inputs import Batch
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.padding import padding_as_when_unwatched
from fedworth.scoring.module.program import Program, Slot, Step, leaves, mapped

# With the properties, these say nothing of a tensor's values.
_METADATA = {
    *("__get__", "__len__", "dim", "element_size", "get_device", "is_complex", "is_contiguous"),
    *("is_floating_point", "ndimension", "nelement", "numel", "size", "stride", "type"),
}
# These take masks and indices, and give a shape that does not depend on their values.
_SELECTING = {"__mul__", "__rmul__", "float", "gather", "masked_fill", "mul", "to", "type_as", "where"}
_PLAIN = (Slot, Number, str, torch.dtype, torch.device, torch.layout, torch.memory_format, type(...))


class CannotSplitError(Exception):
    """The top might not make the same calls, on the same activations, for every coalition."""


@dataclass(frozen=True)
class Split:
    top: Program
    activations: list[Tensor]
    rows: int


@torch.no_grad()
def split(network: Network, batch: Batch, trained: Collection[Tensor]) -> Split:
    """Run the module once."""
    watcher = _Watcher(network.module, trained)
    with network.fixed_randomness(), padding_as_when_unwatched(network.module):
        before = _random_state(network.device)
        with watcher:
            outputs = network.forward(batch.inputs)
        if not _random_state(network.device).equal(before):
            raise CannotSplitError("It is random.")
    return Split(*watcher.finish(outputs), len(batch))


class _Source(IntEnum):
    """A call's results have the highest source among its arguments."""

    NOTHING = 0  # as of `arange(rows)`, which the top makes again, since its values may follow the batch
    FROZEN = 1
    TRAINED = 2


@dataclass(eq=False)
class _Memory:
    """What a tensor and its views share."""

    held: bool = False  # by the module, as a parameter or buffer
    written: _Source = _Source.NOTHING  # the highest source that was written into it
    copies: int = 0  # the activations taken from it
    writes: int = 0  # by the frozen part
    viewed_by_top: bool = False


@dataclass(eq=False)
class _Value:
    tensor: weakref.ref[Tensor]
    memory: _Memory
    origin: _Source
    slot: Slot | None = None
    writes: int = 0  # that its memory had seen when it got the slot

    @property
    def source(self) -> _Source:
        return max(self.origin, self.memory.written)


class _Watcher(TorchFunctionMode):
    def __init__(self, module: nn.Module, trained: Collection[Tensor]) -> None:
        super().__init__()
        self._own = set(map(id, chain(module.parameters(), module.buffers())))
        self._trained = set(map(_address, trained))
        self._values: dict[int, _Value] = {}
        self._memories: list[_Memory] = []  # by slot
        self._held: dict[Slot, Tensor] = {}
        self._activations: dict[Slot, Tensor] = {}
        self._steps: list[tuple[Step, list[_Memory]]] = []  # each with what it makes or writes
        self._failure: Exception | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._failure:
            return func(*args, **(kwargs or {}))
        try:
            return self._follow(func, args, kwargs or {})
        except Exception as failure:  # kept, since the module might catch it
            self._failure = failure
            raise

    def finish(self, outputs: Tensor) -> tuple[Program, list[Tensor]]:
        """The steps that lead to `outputs`, and the activations that they take."""
        if self._failure or self._value(outputs).source is not _Source.TRAINED:
            raise CannotSplitError("Its outputs do not come from its trained tensors.") from self._failure
        output = self._slot(outputs)
        needed, steps = {self._memories[output.number]}, []
        for step, changed in reversed(self._steps):
            if needed.intersection(changed):
                given = list(leaves([step.arguments, step.keywords]))
                if not all(leaf is None or isinstance(leaf, _PLAIN) for leaf in given):
                    raise CannotSplitError("A step takes an object that may change.")
                needed.update(self._memories[leaf.number] for leaf in given if type(leaf) is Slot)
                steps.append(step)
        steps.reverse()
        used = dict.fromkeys(leaf for leaf in leaves([steps, output]) if type(leaf) is Slot)
        held, taken = ([slot for slot in used if slot in kind] for kind in (self._held, self._activations))
        slots = {slot: Slot(number) for number, slot in enumerate(dict.fromkeys([*held, *taken, *used]))}
        steps = mapped(lambda leaf: slots[leaf] if type(leaf) is Slot else leaf, steps)
        top = Program([self._held[slot] for slot in held], steps, slots[output])
        return top, [self._activations[slot] for slot in taken]

    def _follow(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        given = _tensors([args, kwargs])
        values = list(map(self._value, given))
        source = max((value.source for value in values), default=_Source.NOTHING)
        if source is _Source.TRAINED:
            trained = [tensor for tensor, value in zip(given, values, strict=True) if value.source is source]
            _check_top_call(name, trained, len(args) + len(kwargs))
        written = [self._value(tensor).memory for tensor in _written(name, args, kwargs)]
        if source is not _Source.FROZEN:  # before the call, which may write into an activation
            arguments = mapped(lambda x: self._slot(x) if isinstance(x, Tensor) else x, (args, kwargs))
        for memory in written:
            _write(memory, source)

        result = func(*args, **kwargs)

        made = _tensors(result)
        if not written and not made:
            # Python may branch on the frozen part, where every coalition takes the same branch.
            if source is _Source.TRAINED and name not in _METADATA:
                raise CannotSplitError("Python reads values that depend on the trained tensors.")
            return result
        if not written and any(
            tensor is result and value.source is _Source.FROZEN
            for tensor, value in zip(given, values, strict=True)
        ):
            return result  # as of `mask.type_as(hidden)`, when there is nothing to convert
        shared = {_address(tensor): value.memory for tensor, value in zip(given, values, strict=True)}
        results = []
        for tensor in made:
            memory = (tensor.numel() and shared.get(_address(tensor))) or _Memory()
            memory.viewed_by_top |= source is _Source.TRAINED
            results.append(_Value(weakref.ref(tensor), memory, source))
            self._values[id(tensor)] = results[-1]
        if source is not _Source.FROZEN:
            step = Step(func, arguments[0], arguments[1], tuple(map(self._new_slot, results)))
            self._steps.append((step, [*written, *(value.memory for value in results)]))
        return result

    def _value(self, tensor: Tensor) -> _Value:
        value = self._values.get(id(tensor))
        if value is None or value.tensor() is not tensor:
            # An input, a weight, or the work of TorchScript or NumPy, which cannot be watched.
            source = _Source.TRAINED if _address(tensor) in self._trained else _Source.FROZEN
            memory = _Memory(held=source is _Source.TRAINED or id(tensor) in self._own)
            value = self._values[id(tensor)] = _Value(weakref.ref(tensor), memory, source)
            if memory.held:
                self._held[self._new_slot(value)] = tensor
        return value

    def _slot(self, tensor: Tensor) -> Slot:
        """Where a step finds the tensor. One of the frozen part is copied as it is now."""
        value = self._value(tensor)
        if value.slot is not None and value.writes == value.memory.writes:
            return value.slot
        if value.memory.written is _Source.TRAINED:
            raise CannotSplitError("The top wrote into another view of this tensor.")
        value.memory.copies += 1
        slot = self._new_slot(value)
        self._activations[slot] = unexpanded(tensor).clone().expand(tensor.shape)
        return slot

    def _new_slot(self, value: _Value) -> Slot:
        value.slot, value.writes = Slot(len(self._memories)), value.memory.writes
        self._memories.append(value.memory)
        return value.slot


def _check_top_call(name: str, trained: list[Tensor], arguments: int) -> None:
    """Masks and indices that follow the weights can give shapes that do so too."""
    searches = "unique" in name or "nonzero" in name or ("where" in name and arguments == 1)
    takes_indices = not all(tensor.is_floating_point() or tensor.is_complex() for tensor in trained)
    if searches or (takes_indices and name not in _SELECTING):
        raise CannotSplitError("A shape may depend on the trained tensors.")
    if any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")):
        raise CannotSplitError("The top runs under autocast.")


def _write(memory: _Memory, source: _Source) -> None:
    if memory.held:
        raise CannotSplitError("It changes its own tensors.")
    if memory.viewed_by_top if source is _Source.FROZEN else memory.copies > 1:
        raise CannotSplitError("A write would not reach every copy of an activation.")
    if source is _Source.FROZEN:
        memory.writes, memory.copies = memory.writes + 1, 0
    memory.written = max(memory.written, source)


def _written(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """By PyTorch's naming, since tensors made in inference mode do not count their writes."""
    if name == "__set__":
        raise CannotSplitError("It sets an attribute of a tensor.")
    operator = name == "__setitem__" or (name.startswith("__i") and hasattr(int, name.replace("i", "r", 1)))
    if operator or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__")):
        return _tensors(args[:1] or kwargs)
    return _tensors(kwargs.get("out"))


def unexpanded(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` made, as of an attention mask for every query."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _random_state(device: torch.device) -> Tensor:
    states = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *states])
