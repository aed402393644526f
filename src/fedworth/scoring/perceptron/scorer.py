"""Scoring many perceptrons together.

A first layer's output is linear in its weights. So it is computed for a few basis vectors and
mixed for each model, in blocks that stay in the processor's cache. Later layers are exact.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedworth.run.states import State
from fedworth.scoring.base import OutputScorer
from fedworth.scoring.blocks import Block
from fedworth.scoring.ensemble import Runner, States
from fedworth.scoring.layout import Targets
from fedworth.scoring.metrics import MetricSpec
from fedworth.scoring.model import agree
from fedworth.scoring.module.network import Network
from fedworth.scoring.perceptron.low_rank import factorise
from fedworth.scoring.perceptron.tracing import Perceptron, apply_stacked, trace_perceptron
from fedworth.scoring.survey import Survey
from fedworth.updates import ModelBatch, UpdateMatrix

# The most that a model's first layer may be off, as a part of its distance from the initial model.
TOLERANCE = 2e-3
# A job of fewer multiplications than this is quick anyway, so it is done to float32's precision.
SMALL_JOB = 5e10
COMPILED_JOB = 1e9  # from here on, the kernel repays the time it takes to compile
Outputs = tuple[
    slice, Tensor, bool
]  # rows, [models, outputs, rows], and whether those are only the best class
_ROUNDING = 1e-6
_MOST_UNMIXED = 64  # more whole first layers are a large product, which torch does better
_SIDE_BY_SIDE_NUMBERS = 2**24
_SKETCH_WIDTH = 2048
_CACHED_NUMBERS = {"cpu": 2**19, "cuda": 2**27}


def perceptron_scorer(network: Network, survey: Survey, metric: MetricSpec) -> PerceptronScorer | None:
    """The quick scorer, if the network computes a perceptron and it gives the same outputs."""
    ends, batches = survey.models, survey.task.test.batches
    if network.prepares_for_eval or survey.outputs is None or not survey.understood or not survey.task.by_row:
        return None
    if not all(batch.divisible for batch in batches):
        return None
    varying = [*ends.matrix.shapes, *(ends.overrides.matrix.shapes if ends.overrides else ())]
    with network.fixed_randomness():
        perceptron = trace_perceptron(network.forward, network.tensors, [b.inputs for b in batches], varying)
    if not perceptron or any(
        key in varying and key not in ends.matrix.shapes for key in perceptron.tensors()
    ):
        return None
    # Tracing cannot see arithmetic done outside torch.
    scorer = PerceptronScorer(network, survey, metric, perceptron)
    expected = torch.cat([each.reshape(2, each.shape[1], -1).mT for each in survey.outputs], dim=2)
    found = torch.cat([outputs.clone() for _, outputs, _ in scorer.outputs(ends)], dim=2)
    return scorer if all(map(agree, found, expected, strict=True)) else None


class PerceptronScorer(OutputScorer):
    name = "perceptron"
    shares_work = True

    def __init__(self, network: Network, survey: Survey, metric: MetricSpec, perceptron: Perceptron) -> None:
        super().__init__(network, survey, metric)
        self.network = network
        self._first, self._rest = perceptron.first, perceptron.rest
        self._by_batch = perceptron.features
        self._units, self._inputs = map(int, network.tensors[self._first.weight].shape)
        self._relu_layers = perceptron.relu_layers() or []
        self._labels = torch.cat([batch.labels for batch in self.test.batches])
        self._later_keys = perceptron.tensors(start=1)
        self._coordinates: WeakKeyDictionary[UpdateMatrix, Tensor] = WeakKeyDictionary()

    @cached_property
    def _features(self) -> Tensor:
        return torch.cat(self._by_batch)

    def numbers_per_model(self, models: ModelBatch) -> int:
        return sum(self.network.tensors[key].numel() for key in [*self._first.tensors, *self._later_keys])

    def cost(self) -> float:
        # Mixing takes about an eighth of a first layer's work.
        later = sum(self.network.tensors[key].numel() for key in self._later_keys)
        return 2 * self.test.rows * (self._units * self._inputs / 8 + later)

    def scores(self, models: ModelBatch) -> Tensor:
        if not models.bounds or models.is_plain(self._first.tensors):
            return super().scores(models)
        # A linear model has bounds on its first layer. Those models that they leave alone can still be mixed.
        free, changed = replace(models, bounds=None), models.changed_by_bounds()
        parts = [part for part in (free[~changed], models[changed]) if len(part)]
        return torch.cat(list(map(super().scores, parts)))[changed.argsort(stable=True).argsort()]

    def blocks(self, models: ModelBatch) -> Iterator[Block]:
        for rows, outputs, are_guesses in self.outputs(models, self.metric.needs_only_guesses):
            targets = self.task.of_rows(rows)
            if self.metric.whole_rows:
                outputs, targets = outputs.mT, Targets(self._labels[rows], targets.rows, rows.start)
            yield Block(slice(None), outputs, targets, are_guesses)

    def outputs(self, models: ModelBatch, only_guesses: bool = False) -> Iterator[Outputs]:
        """With `only_guesses`, it may give the best class alone. Later outputs may overwrite earlier ones."""
        later = self._tensors(models, self._later_keys)
        factors = self._factorise(models) if models.is_plain(self._first.tensors) else None
        if factors is None:
            mixing, first = None, self._tensors(models, self._first.tensors)
        else:
            mixing, basis = factors
            first = self._tensors(ModelBatch(models.matrix, basis), self._first.tensors, origin=basis[:, 0])
        if self._is_for_kernel(len(models)) and (factors or len(models) <= _MOST_UNMIXED):
            yield from self._fused(self._by_batch, first, mixing, later, only_guesses)
        else:
            yield from self._in_torch(len(models), first, mixing, later)

    def side_by_side(self, count: int) -> Runner | None:
        return self._side_by_side if self._is_for_kernel(count) else None

    def _side_by_side(self, states: States, numbers: list[int]) -> Iterator[tuple[slice, int, Tensor]]:
        """An ensemble's `Runner`."""
        own, batches = self.network.tensors, [self._by_batch[number] for number in numbers]
        keys = {*self._first.tensors, *self._later_keys}
        size = min(_MOST_UNMIXED, max(1, _SIDE_BY_SIDE_NUMBERS // sum(own[key].numel() for key in keys)))
        for start in range(0, len(states), size):
            loaded = [state() for state in states[start : start + size]]
            stacks = {key: torch.stack([each.get(key, own[key]).detach() for each in loaded]) for key in keys}
            runs = [outputs.clone() for _, outputs, _ in self._fused(batches, stacks, None, stacks, False)]
            for number, outputs in zip(
                numbers, torch.cat(runs, 2).split([*map(len, batches)], 2), strict=True
            ):
                yield slice(start, start + size), number, outputs.mT

    def _is_for_kernel(self, count: int) -> bool:
        fits = len(self._relu_layers) > 1 and self._by_batch[0].is_cpu and self.task.dtype == torch.float32
        return fits and self._job(count) > COMPILED_JOB

    def _fused(
        self, features: list[Tensor], first: State, mixing: Tensor | None, later: State, only_guesses: bool
    ) -> Iterator[Outputs]:
        from fedworth.scoring.perceptron.fused import fused_outputs

        layers = [(later[layer.weight], later.get(layer.bias or "")) for layer in self._relu_layers[1:]]
        basis, last_steps = (
            (first[self._first.weight], first.get(self._first.bias or "")),
            self._rest[2 * len(layers) :],
        )
        only_guesses &= not last_steps and self.task.layout.exclusive and self.task.layout.channels > 1
        for rows, values in fused_outputs(features, basis, mixing, layers, only_guesses):
            yield rows, apply_stacked(last_steps, values, later), only_guesses

    def _in_torch(self, count: int, first: State, mixing: Tensor | None, later: State) -> Iterator[Outputs]:
        rank = len(first[self._first.weight])
        cached = _CACHED_NUMBERS[self.network.device.type]
        widest = max([self._units, *(later[key].shape[1] for key in later)])
        held = 2 * rank * self._units  # for each row
        if self._features.is_cuda:  # where a block is so large that all models' outputs must be counted too
            held += count * self.task.layout.channels
        block_rows = max(128, _floor_power_of_two(cached // held))
        block_models = max(1, cached // (widest * block_rows))
        groups = [slice(start, start + block_models) for start in range(0, count, block_models)]
        weights = [{key: stack[group] for key, stack in later.items()} for group in groups]
        for rows, projected in self._project(first, block_rows):
            blocks = []
            for group, tensors in zip(groups, weights, strict=True):
                hidden = projected[group] if mixing is None else mixing[group] @ projected
                blocks.append(apply_stacked(self._rest, hidden.view(len(hidden), self._units, -1), tensors))
            yield rows, torch.cat(blocks), False

    def _job(self, count: int) -> int:
        return count * self.test.rows * self._units * self._inputs

    def _factorise(self, models: ModelBatch) -> tuple[Tensor, Tensor] | None:
        """`mixing @ basis` in place of the coefficients, if that is quicker."""
        # Mixing costs rank · (inputs + models) for each unit and row, against inputs · models.
        most = min(self._inputs * len(models) // (self._inputs + len(models)) - 2, _SKETCH_WIDTH // 3)
        if most < 1:
            return None
        factors = factorise(
            models.coefficients[:, 1:],
            self._coordinates_of(models.matrix)[1:-1],
            TOLERANCE if self._job(len(models)) > SMALL_JOB else _ROUNDING,
            most,
        )
        if factors is None:
            return None
        mixing, basis = factors
        mixing = torch.cat([models.coefficients[:, :1], mixing], dim=1)
        return mixing.to(self._by_batch[0]), torch.block_diag(basis.new_ones(1, 1), basis)

    def _coordinates_of(self, matrix: UpdateMatrix) -> Tensor:
        """The matrix's first layers, with each weight scaled by the size of the input that it meets."""
        if matrix not in self._coordinates:
            squares = torch.stack([batch.square().sum(0) for batch in self._by_batch]).sum(0)
            sizes = (squares.cpu() / self.test.rows).sqrt(), torch.ones(())
            scales = {
                key: size
                for key, size in zip(self._first.tensors, sizes, strict=False)
                if key in matrix.shapes
            }
            self._coordinates[matrix] = matrix.coordinates(scales, _SKETCH_WIDTH)
        return self._coordinates[matrix]

    def _tensors(self, models: ModelBatch, keys: list[str], origin: Tensor | None = None) -> State:
        """Stacked tensors on the device. One that training never changed is the network's own."""
        stacked = models.stacked(keys, self.network.device)
        for key in set(keys) - stacked.keys():
            fixed = self.network.tensors[key].expand(len(models), *self.network.tensors[key].shape)
            stacked[key] = (
                fixed if origin is None else (fixed.movedim(0, -1) * origin.to(fixed)).movedim(-1, 0)
            )
        return stacked

    def _project(self, first: State, block_rows: int) -> Iterator[tuple[slice, Tensor]]:
        """The first layer's outputs [basis, units · rows], a block of rows at a time."""
        weight = first[self._first.weight].reshape(-1, self._inputs)
        bias = first[self._first.bias].reshape(-1, 1) if self._first.bias else weight.new_zeros(1, 1)
        for start in range(0, self.test.rows, block_rows):
            features = self._features[start : start + block_rows]
            projected = torch.addmm(bias, weight, features.T)
            yield slice(start, start + len(features)), projected.view(-1, self._units * len(features))


def _floor_power_of_two(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
