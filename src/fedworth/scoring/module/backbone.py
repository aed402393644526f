"""Running what no coalition changes over the test set once."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from fedworth import progress
from fedworth.run.states import State, digest
from fedworth.scoring.inputs import Batch, joined
from fedworth.scoring.model import agree
from fedworth.scoring.module.cost import operations
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.on_disk import on_disk
from fedworth.scoring.module.splitting import CannotSplitError, Split, split
from fedworth.scoring.module.top import Top, Variant, identical
from fedworth.scoring.module.tuning import fit_to_cache
from fedworth.scoring.test_set import TestSet
from fedworth.updates import ModelBatch

KEPT_BYTES = 2**29  # of activations in memory. Joining their batches takes as much again
_CARD_SHARE = 1 / 8  # the same on a GPU
_LARGEST_TOP = 0.9  # of the whole module's operations
_FEW_ROWS, _CHECKED_PARTS = 4, 8


def without_backbone(whole: Network, test: TestSet, ends: ModelBatch) -> tuple[Top, TestSet] | None:
    """The trained top and a test set of its inputs, if that saves work and gives the module's outputs."""
    if not all(batch.divisible for batch in test.batches):
        return None
    try:
        backbone = _Backbone(whole, test, *ends.each())
        backbone.check_worth_splitting()
        return backbone.run()
    except Exception as reason:  # if the module is at fault, running it whole will say so
        logging.getLogger("fedworth").debug("Each coalition runs the whole module. %s", reason)
        return None


class _Backbone:
    def __init__(self, whole: Network, test: TestSet, initial: State, final: State) -> None:
        self._whole, self._test, self._initial, self._final = whole, test, initial, final
        self._trained, self._prepares = _trained_tensors(whole, initial, final)
        self._parts = [
            part for batch in test.batches for part in batch.split(whole.rows_at_once or len(batch))
        ]
        self._variants: dict[Variant, int] = {}  # each with the number of its first part

    def check_worth_splitting(self) -> None:
        """It leaves the final model loaded."""
        sample = self._parts[0].first(2)
        self._whole.load(self._initial)
        before = self._split(sample)
        with torch.no_grad():
            tensors = [*before.top.held, *map(Tensor.clone, before.activations)]
            left = operations(lambda: before.top(tensors, len(sample))) / len(sample)
        if left >= _LARGEST_TOP * self._whole.cost(sample):
            raise CannotSplitError("Too little of it is frozen.")
        self._whole.load(self._final)
        after = self._split(sample)
        # Watching misses what TorchScript or NumPy does with trained tensors.
        same_calls = before.top.matches(after.top, len(sample))
        if not (same_calls and all(map(identical, before.activations, after.activations, strict=True))):
            raise CannotSplitError("What seemed frozen depends on the trained tensors.")

    def run(self) -> tuple[Top, TestSet]:
        rest = self._top_batches()
        first = next(rest)
        size = _bytes(first) * sum(map(_bytes, self._parts)) / _bytes(self._parts[0])
        fits = size <= _room(self._whole.device)
        batches = [first, *rest] if fits else on_disk(chain([first], rest), size)
        top = Top(self._whole, self._variants, self._trained, self._prepares)
        self._check(top, batches)
        test = self._test.holding(batches)
        test.batches_were_chosen = True  # so they stay, if the top takes statistics from its batch
        test = top.fit_batches(test) if fits else test
        fit_to_cache(top, test.batches[0])
        return top, test

    def _split(self, batch: Batch) -> Split:
        return split(self._whole, batch, self._trained)

    def _top_batches(self) -> Iterator[Batch]:
        # With one more row, the module takes the same branches for every part: it keeps an attention mask
        # where nothing else is padded, and `squeeze` leaves the axis of a single row.
        takes_several = any(len(part) > 1 for part in self._parts)
        padded = _most_padded_row(self._parts)
        with progress.task("Running the frozen layers", self._test.rows) as advance:
            for number, part in enumerate(self._parts):
                extended = takes_several and (padded or len(part) == 1)
                watched = joined([part, padded or part]) if extended else part
                found = self._split(watched)
                variant = next((known for known in self._variants if known.takes(found)), None)
                variant = variant or self._new_variant(watched, found)
                self._variants.setdefault(variant, number)
                advance(len(part))
                yield replace(part, inputs=variant.inputs(found)).part(0, len(part))

    def _new_variant(self, batch: Batch, found: Split) -> Variant:
        """It takes a second batch of another size. A few rows will do, unless they take another branch."""
        if len(batch) > _FEW_ROWS:
            with suppress(CannotSplitError):
                return Variant(found, self._split(batch.part(len(batch) - _FEW_ROWS, len(batch))))
        return Variant(found, self._split(joined([batch, batch.first(1)])))

    def _check(self, top: Top, batches: list[Batch]) -> None:
        """A few rows out of order show that no row's outputs depend on its batch."""

        def few(number: int) -> tuple[Batch, Batch]:
            return _few_rows(self._parts[number]), _few_rows(batches[number])

        each_variant = list(map(few, self._variants.values()))
        spread = map(few, range(len(batches) - 1, 0, -max(1, len(batches) // _CHECKED_PARTS)))
        for state, pairs in [
            (self._initial, each_variant),
            (self._final, [*each_variant, *spread, (self._parts[0], batches[0])]),
        ]:
            top.load(state)
            found = [top(activations) for _, activations in pairs]
            self._whole.load(state)  # which may do more than the top's loading
            with self._whole.fixed_randomness():
                if not all(map(agree, found, (self._whole(rows) for rows, _ in pairs), strict=True)):
                    raise CannotSplitError("The top gives other outputs than the whole module.")


def _trained_tensors(network: Network, initial: State, final: State) -> tuple[list[Tensor], bool]:
    """Those that differ between coalitions, and whether loading a model does more than copy it in."""
    trained = [network.tensors[key] for key in final]
    if not network.prepares_for_eval:
        return trained, False
    # Many a module has a `train` of its own only to keep its backbone in evaluation mode.
    own, marks = [*network.module.parameters(), *network.module.buffers()], []
    for state in (initial, final):
        network.load(state)
        marks.append([digest([tensor]) for tensor in own])
    changed = [tensor for tensor, before, after in zip(own, *marks, strict=True) if before != after]
    copied = all(network.tensors[key].equal(tensor.to(network.tensors[key])) for key, tensor in final.items())
    plain = copied and set(map(id, changed)) <= set(map(id, trained)) <= set(map(id, own))
    return [*trained, *changed], not plain


def _most_padded_row(batches: list[Batch]) -> Batch | None:
    """The one with the most zeros among its tokens and masks, if it has any and all rows have one shape."""
    if len({tuple(tensor.shape[1:] for tensor in (*b.inputs, b.labels)) for b in batches}) > 1:
        return None
    most, found = 0, None
    for batch in batches:
        zeros = [(t == 0).flatten(1).sum(1) for t in batch.inputs if t.ndim > 1 and not t.is_floating_point()]
        if zeros:
            count, row = map(int, torch.stack(zeros).sum(0).max(0))
            if count > most:
                most, found = count, batch.part(row, row + 1)
    return found


def _few_rows(batch: Batch) -> Batch:
    return batch.select(torch.arange(len(batch) - 1, -1, -max(1, len(batch) // _FEW_ROWS)))


def _bytes(batch: Batch) -> int:
    return sum(tensor.nbytes for tensor in batch.inputs)


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        return _CARD_SHARE * int(torch.cuda.get_device_properties(device).total_memory)
    return KEPT_BYTES
