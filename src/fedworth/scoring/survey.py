"""A first look at the initial and final models' outputs, which show what kind of model this is."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.run.states import State, digest, is_finite
from fedworth.scoring.find_layout import AmbiguousLayoutError, Known, Needs, find_layout
from fedworth.scoring.inputs import Batch
from fedworth.scoring.layout import OutputLayout
from fedworth.scoring.metrics import MetricSpec
from fedworth.scoring.model import Model
from fedworth.scoring.task import Task
from fedworth.scoring.test_set import TestSet
from fedworth.updates import ModelBatch

_KEPT_NUMBERS = 2**23  # of one model's outputs


@dataclass(frozen=True)
class Survey:
    task: Task
    models: ModelBatch  # the initial and the final one
    outputs: list[Tensor] | None  # theirs, [2, rows, ...] for each batch, if they are few
    sums: Tensor  # of their outputs in each row
    understood: bool  # False if only the user's own metric knows how the outputs and labels line up

    def digest(self) -> str:
        return digest([self.task.layout, self.sums, *(self.outputs or [])])


@torch.no_grad()
def survey(model: Model, test: TestSet, layout: OutputLayout | None, ends: ModelBatch) -> Survey:
    known = layout or OutputLayout(1, classifier=False, next_token=model.next_token)
    probabilities, shapes, sums = known.classifier, [], []
    kept: list[Tensor] | None = []
    for name, state in zip(("initial", "final"), ends.each(), strict=True):
        model.load(state)
        numbers = 0
        with model.fixed_randomness():
            for batch in test.batches:
                outputs = known.aligned(model(batch)).to(model.dtype)
                if not is_finite(outputs):
                    raise FedworthError(
                        f"The run's {name} model gives non-finite outputs{_cause(state, batch)}."
                    )
                if layout and not layout.survival:
                    _check_fit(outputs, batch, layout)
                probabilities = probabilities and _are_probabilities(outputs, known)
                shapes.append(outputs.shape)
                sums.append(
                    outputs.reshape(len(batch), -1).sum(1) if outputs.numel() else outputs.new_zeros(1)
                )
                numbers += outputs.numel()
                kept = [*kept, outputs] if kept is not None and numbers <= _KEPT_NUMBERS else None
                del outputs
    count = len(test.batches)
    pairs = kept and list(map(torch.stack, zip(kept[:count], kept[count:], strict=True)))
    task = Task(test, known, shapes[:count], probabilities, model.dtype, model.device)
    return Survey(task, ends, pairs, torch.cat(sums), layout is not None)


def read_layout(model: Model, test: TestSet, metric: MetricSpec, known: Known) -> OutputLayout | None:
    """None if a metric that is not built in is left to make sense of the shapes."""

    def read(classifier: bool) -> OutputLayout:
        needs = Needs(metric.name, classifier, metric.per_channel, metric.kind == "masks")
        # The longest rows first. A batch of another length can settle what the first leaves open.
        by_shape = {batch.labels.shape[1:]: batch for batch in reversed(test.batches)}
        first, *others = sorted(by_shape.values(), key=lambda batch: -batch.labels[0].numel())

        def of(batch: Batch) -> OutputLayout:
            with model.fixed_randomness():
                sample = batch.first(2)
                return find_layout(model(sample), sample.labels, test, needs, known)

        try:
            return of(first)
        except AmbiguousLayoutError:
            if not others:
                raise
            return of(others[0])

    if metric.kind == "survival":
        if model(sample := test.batches[0].first(2)).numel() != len(sample):
            raise FedworthError(f"The metric {metric.name} needs one output for each row: its risk.")
        return OutputLayout(1, classifier=False, one_item=True, survival=True)
    if metric.kind != "any":
        return read(metric.kind != "numbers")
    for classifier in (True, False):
        with suppress(FedworthError):
            if not (layout := read(classifier)).hard:
                return layout
    return None


def _check_fit(outputs: Tensor, batch: Batch, layout: OutputLayout) -> None:
    if outputs.numel() != layout.labels(batch)[:, 0].numel() * layout.channels:
        raise FedworthError(
            f"From row {batch.start:,} on, outputs of the shape {list(outputs.shape)} do not fit labels of "
            f"the shape {list(batch.labels.shape)} as those of other rows do."
        )


def _are_probabilities(outputs: Tensor, layout: OutputLayout) -> bool:
    if not outputs.numel():
        return True
    if outputs.min() < 0 or outputs.max() > 1:
        return False
    return not layout.exclusive or bool(((layout.by_item(outputs[None]).sum(2) - 1).abs() < 1e-4).all())


def _cause(state: State, batch: Batch) -> str:
    if not all(map(is_finite, batch.inputs)):
        return ": the test set has non-finite inputs (NaN or infinity), and the model does not fill them in"
    for key, tensor in state.items():
        if key.endswith(("running_var", "variance")) and tensor.min() < 0:
            return f": its variance {key!r} is negative, as a server's momentum on buffers can make it"
    return " on the test set"
