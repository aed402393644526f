"""The torch calls that a module made, to be made again on any number of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from fedworth.scoring.module.op_recorder import tensors_in

_NESTING = (tuple, list, dict, slice)


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor. The module's own come first, then the activations, then what the steps make."""

    number: int


@dataclass(frozen=True)
class _PerRow:
    """Stands for a size that grows with the batch."""

    factor: int


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    made: tuple[Slot, ...]


class Program:
    """Steps that take the module's `held` tensors and a batch's activations to its `output`."""

    def __init__(self, held: list[Tensor], steps: list[Step], output: Slot) -> None:
        self.held, self.steps, self.output = held, steps, output
        last_use = {
            leaf: place for place, step in enumerate(steps) for leaf in leaves(step) if type(leaf) is Slot
        }
        self._spent: list[list[int]] = [[] for _ in steps]
        for slot, place in last_use.items():
            self._spent[place] += [slot.number] * (slot != output)
        self._steps_for = lru_cache(16)(lambda rows: _sized(steps, rows))

    def __call__(self, tensors: Sequence[Tensor], rows: int) -> Tensor:
        """`tensors` stand for those held, and then for the activations."""
        values = dict(enumerate(tensors))

        def filled(part: Any) -> Any:
            if type(part) is Slot:
                return values[part.number]
            return mapped(filled, part) if isinstance(part, _NESTING) else part

        for step, spent in zip(self._steps_for(rows), self._spent, strict=True):
            keywords = {key: filled(part) for key, part in step.keywords.items()}
            result = step.function(*map(filled, step.arguments), **keywords)
            values.update(zip([slot.number for slot in step.made], tensors_in(result), strict=True))
            for number in spent:
                del values[number]
        return values[self.output.number]

    def matches(self, traced: Program, rows: int) -> bool:
        """Whether it makes the very calls that were `traced` on a batch of so many rows."""
        same_tensors = list(map(id, self.held)) == list(map(id, traced.held))
        return same_tensors and self.output == traced.output and self._steps_for(rows) == traced.steps

    def for_any_rows(self, rows: int, other: Program, other_rows: int) -> Program | None:
        """From the traces of two batches, if they differ only in sizes that are multiples of the rows."""
        others = leaves(other.steps)

        def general(leaf: Any) -> Any:
            differs = next(others, None) != leaf
            return _PerRow(leaf // rows) if differs and type(leaf) is int else leaf

        program = Program(self.held, mapped(general, self.steps), self.output)
        return program if program.matches(self, rows) and program.matches(other, other_rows) else None


def _sized(steps: list[Step], rows: int) -> list[Step]:
    sized: list[Step] = mapped(lambda leaf: leaf.factor * rows if type(leaf) is _PerRow else leaf, steps)
    return sized


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if not isinstance(nested, _NESTING):
        return function(nested)
    if isinstance(nested, tuple):
        parts = [mapped(function, part) for part in nested]
        return Step(*parts) if type(nested) is Step else tuple(parts)
    if isinstance(nested, list):
        return [mapped(function, part) for part in nested]
    if isinstance(nested, dict):
        return {key: mapped(function, part) for key, part in nested.items()}
    return slice(*mapped(function, (nested.start, nested.stop, nested.step)))


def leaves(nested: Any) -> Iterator[Any]:
    found: list[Any] = []
    mapped(found.append, nested)
    return iter(found)
