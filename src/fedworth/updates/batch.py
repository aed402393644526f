"""What a game hands to a scorer."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedworth.run.states import State
from fedworth.updates.matrix import BLOCK_NUMBERS, CPU, InMemoryMatrix, UpdateMatrix
from fedworth.updates.roles import TensorRoles
from fedworth.updates.stored import written

HELD_NUMBERS = 2**27  # of the models that `each` builds at once
_WRITING = 8  # a model that goes through a file costs about as much as reading this many rows


@dataclass(frozen=True)
class Bounds:
    """How far a layer may lie below and above `centre`, for each of its outputs."""

    centre: ModelBatch
    down: Tensor  # [models, outputs]
    up: Tensor
    axes: Mapping[str, int]  # of each tensor: 0 if the outputs come first, and −1 if last

    def __getitem__(self, models: slice | Tensor) -> Bounds:
        return Bounds(self.centre[models], self.down[models], self.up[models], self.axes)

    def parts(self) -> list[slice]:
        """Few enough models at a time that their limits take little memory."""
        size = max(1, BLOCK_NUMBERS // self.centre.matrix.parameters)
        return [slice(start, start + size) for start in range(0, len(self.centre), size)]

    def clamp(self, stacks: State, device: torch.device) -> None:
        for part in self.parts():
            for key, centre in self.centre[part].stacked(stacks, device).items():
                others = [1] * (centre.ndim - 2)
                shape = (len(centre), *others, -1) if self.axes[key] else (len(centre), -1, *others)
                down, up = (end[part].view(shape).to(centre) for end in (self.down, self.up))
                stacks[key][part].clamp_(centre - down, centre.add_(up))


@dataclass(frozen=True)
class ModelBatch:
    """Model j is `coefficients[j] @ matrix`, within `bounds`. For parameters, the first coefficient is 1."""

    matrix: UpdateMatrix
    coefficients: Tensor  # [models, matrix.rows]
    overrides: ModelBatch | None = None  # tensors that follow a rule of their own, such as buffers
    bounds: Bounds | None = None

    @classmethod
    def of(cls, initial: State, stacks: State, roles: TensorRoles) -> ModelBatch:
        """Models that are already built, given as stacked tensors."""
        count = len(next(iter(stacks.values())))

        def batch(keys: list[str], from_initial: int) -> ModelBatch:
            rows = {key: torch.cat([initial[key][None], stacks[key]]).to(roles.dtype) for key in keys}
            for stack in rows.values() if from_initial else ():
                stack[1:] -= stack[0]
            coefficients = torch.eye(1 + count, dtype=torch.float64)[1:]
            coefficients[:, 0] = from_initial
            return cls(InMemoryMatrix(1 + count, rows, roles.dtype), coefficients)

        return replace(
            batch(roles.parameters, 1), overrides=batch(roles.buffers, 0) if roles.buffers else None
        )

    @classmethod
    def displaced(cls, matrix: UpdateMatrix, overrides: ModelBatch | None) -> ModelBatch:
        """The matrix's first row plus each of the others."""
        coefficients = torch.eye(matrix.rows, dtype=torch.float64)[1:]
        coefficients[:, 0] = 1
        return cls(matrix, coefficients, overrides)

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, models: slice | Tensor) -> ModelBatch:
        overrides, bounds = self.overrides, self.bounds
        return ModelBatch(
            self.matrix, self.coefficients[models], overrides and overrides[models], bounds and bounds[models]
        )

    def is_plain(self, keys: Collection[str]) -> bool:
        """Whether the coefficients alone give these tensors."""
        others = filter(None, [self.overrides, self.bounds.centre if self.bounds else None])
        return all(other.matrix.shapes.keys().isdisjoint(keys) for other in others)

    def stacked(self, keys: Collection[str] | None = None, device: torch.device = CPU) -> State:
        """The models' tensors, stacked along a new first dimension: all of them, or those among `keys`.

        They are mixed on `device` if the matrix fits there, and are otherwise moved to it.
        """
        stacks = self.overrides.stacked(keys, device) if self.overrides else {}
        wanted = [key for key in self.matrix.shapes if key not in stacks and (keys is None or key in keys)]
        mixed = self.matrix.on(device).combine(self.coefficients, wanted) if wanted else {}
        stacks |= {key: stack.to(device) for key, stack in mixed.items()}
        if self.bounds:
            self.bounds.clamp(stacks, device)
        return stacks

    def each(self, device: torch.device = CPU) -> Iterator[State]:
        """The models one by one, in bounded memory however many they are."""
        size = max(1, HELD_NUMBERS // max(1, self.matrix.parameters))
        is_streamed = not isinstance(self.matrix.on(device), InMemoryMatrix)
        if not is_streamed or self.matrix.rows < _WRITING * size:
            yield from self._in_groups(size, device)
            return
        # Each group would read the whole run. So one pass builds many groups' models, into a file.
        for part in self._split(self.matrix.rows // 2):
            yield from part._through_a_file(size, device)

    def _split(self, most: int) -> Iterator[ModelBatch]:
        """Into parts of about equal size."""
        size = math.ceil(len(self) / math.ceil(len(self) / most)) if len(self) else 1
        return (self[start : start + size] for start in range(0, len(self), size))

    def _in_groups(self, size: int, device: torch.device) -> Iterator[State]:
        for group in self._split(size):
            tensors = {key: stack.unbind() for key, stack in group.stacked(device=device).items()}
            for index in range(len(group) - 1):
                yield {key: own[index] for key, own in tensors.items()}
            # A copy, or the caller would hold on to this group while the next is built.
            yield {key: tensors.pop(key)[-1].clone() for key in list(tensors)}

    def _through_a_file(self, size: int, device: torch.device) -> Iterator[State]:
        built = self.matrix.combined(self.coefficients, torch.arange(self.matrix.rows))
        stored = written(built) if len(self) > 2 * size else None
        if stored is None:
            yield from self._in_groups(size, device)
            return
        for model in replace(self, matrix=stored, coefficients=torch.eye(len(self)))._split(1):
            yield {key: stack[0].to(device) for key, stack in model.stacked().items()}

    def changed_by_bounds(self) -> Tensor:
        """A flag for each model."""
        changed = torch.zeros(len(self), dtype=torch.bool)
        if self.bounds:
            keys = self.bounds.centre.matrix.shapes
            for part in self.bounds.parts():
                bounded = self[part].stacked(keys)
                for key, free in replace(self[part], bounds=None).stacked(keys).items():
                    changed[part] |= (free != bounded[key]).flatten(1).any(1)
        return changed
