"""Telling the layout from the shapes of the outputs and the labels."""

from dataclasses import dataclass, replace

from torch import Size, Tensor

from fedworth.errors import FedworthError
from fedworth.results.options import ClassAxis
from fedworth.scoring.layout import OutputLayout
from fedworth.scoring.reading import IGNORED
from fedworth.scoring.test_set import TestSet


class AmbiguousLayoutError(FedworthError):
    """The shapes fit more than one reading."""


@dataclass(frozen=True)
class Needs:
    """What a metric asks of the layout."""

    name: str
    classifier: bool
    per_channel: bool = False  # whether its score depends on which axis holds the channels
    masks: bool = False


@dataclass(frozen=True)
class Known:
    """What shows the layout besides the shapes."""

    class_axis: ClassAxis  # as the user states it
    next_token: bool
    last_layer_width: int | None


def find_layout(outputs: Tensor, labels: Tensor, test: TestSet, needs: Needs, known: Known) -> OutputLayout:
    """`outputs` and `labels` are those of one batch of `test`."""
    ours, theirs = _squeezed(outputs.shape), _squeezed(labels.shape)
    shapes = f"outputs of the shape {list(outputs.shape)} and labels of the shape {list(labels.shape)}"
    stated, next_token = known.class_axis, known.next_token
    stated = -1 if next_token or (stated == outputs.ndim - 1 > 1) else stated
    if stated not in (None, 1, -1, "none"):
        raise FedworthError(f"class_axis must be 1, -1 or 'none', not {stated!r}.")

    if (
        needs.classifier
        and not outputs.is_floating_point()
        and (most := _largest(test)) > 1
        and ours == theirs
    ):
        # One more channel stands for any class that the test set lacks.
        layout = OutputLayout(most + 2, channels_last=True, class_numbers=True, hard=True)
    elif ours == theirs or (len(ours) == 1 and outputs.numel() == labels.numel()):
        has_one_channel = known.last_layer_width == 1 or 1 in (*labels.shape[1:2], labels.shape[-1])
        stated = "none" if not stated and len(ours) > 1 and has_one_channel else stated
        layout = _like_outputs(outputs.shape, test, needs, stated, shapes, known.last_layer_width)
    elif not needs.classifier:
        raise FedworthError(
            f"The metric {needs.name} needs a target for each output, but a row has "
            f"{outputs[0].numel()} outputs and {labels[0].numel()} targets ({shapes}). "
            "For a classifier, use a metric such as accuracy."
        )
    else:
        axes = [axis for axis, rest in [(1, ours[1:]), (-1, ours[:-1])] if ours and rest == theirs]
        axes = axes[:1] if len(ours) == 1 else [axis for axis in axes if stated in (None, axis)]
        if not axes:
            along = f" along class_axis={stated!r}" if stated else ""
            raise FedworthError(
                f"The model's outputs do not fit the test set{along}: there are {shapes}. Labels must be "
                "class numbers, in the outputs' shape without the axis of classes, or 0 and 1 in their shape."
            )
        if len(axes) > 1:
            raise _ambiguous(shapes, "class_axis=1 or class_axis=-1")
        layout = OutputLayout(ours[0 if axes == [1] else -1], channels_last=axes == [-1], class_numbers=True)

    layout = replace(layout, next_token=next_token and layout.class_numbers and bool(theirs))
    layout = replace(layout, one_item=all(layout.labels(batch).shape[2] == 1 for batch in test.batches))
    if needs.masks and layout.one_item:
        raise FedworthError(f"The metric {needs.name} needs a mask for each row, but there are {shapes}.")
    if layout.classifier:
        _check_classes(layout, test)
    return layout


def _like_outputs(
    shape: Size, test: TestSet, needs: Needs, stated: ClassAxis, shapes: str, width: int | None
) -> OutputLayout:
    """There is a label for each output."""
    sizes = _squeezed(shape)
    single = OutputLayout(1, classifier=needs.classifier)
    if stated == "none" or not sizes or (stated and shape[stated] == 1):
        return single
    # An axis whose length varies holds positions.
    lengths = [(_squeezed(batch.labels.shape) or (1,)) for batch in test.batches]
    options = [
        replace(single, channels=sizes[end], channels_last=len(sizes) > 1 and axis == -1)
        for axis, end in [(1, 0), (-1, -1)][: len(sizes)]
        if (stated in (None, axis) or len(sizes) == 1) and all(other[end] == sizes[end] for other in lengths)
    ]
    if not options or (not stated and len(sizes) > 1 and 1 in (shape[1], shape[-1])):
        return single
    if not stated and len(sizes) == 1 and needs.masks:
        return single
    one_hot = [
        replace(each, one_hot=True) for each in options if needs.classifier and _is_one_hot(each, test)
    ]
    if len(one_hot) == 1 and (
        stated or len(sizes) != 2 or not needs.masks or one_hot[0].channels < max(sizes)
    ):
        return one_hot[0]
    if stated or len(sizes) == 1:
        return options[0]
    if len(fitting := [each for each in options if each.channels == width]) == 1:
        return fitting[0]
    if not needs.per_channel or (needs.masks and len(sizes) == 2):
        return single
    narrowest = [each for each in options if each.channels == min(sizes) and sizes.count(min(sizes)) == 1]
    if len(sizes) == 2 or not narrowest:
        raise _ambiguous(
            shapes, "class_axis=1, class_axis=-1 or, if there is no such axis, class_axis='none'"
        )
    return narrowest[0]


def _ambiguous(shapes: str, choices: str) -> FedworthError:
    return AmbiguousLayoutError(
        f"With {shapes}, it is ambiguous which axis holds the classes. State it with {choices} "
        "(--class-axis on the command line)."
    )


def _is_one_hot(layout: OutputLayout, test: TestSet) -> bool:
    by_item = map(layout.labels, test.batches)
    return all(((each == 0) | (each == 1)).all() and (each.sum(1) == 1).all() for each in by_item)


def _check_classes(layout: OutputLayout, test: TestSet) -> None:
    classes = layout.channels if layout.class_numbers else 2
    for batch in test.batches:
        labels = batch.labels if batch.labels.is_floating_point() else batch.labels.long()
        strays = labels[((labels % 1 != 0) | (labels < 0) | (labels >= classes)) & (labels != IGNORED)]
        if len(strays):
            cure = f" A label of {IGNORED} is left out of the score."
            if not layout.class_numbers:
                cure = (
                    " For regression, use the metric r2 or squared-error. For more classes, the model must "
                )
                cure += "give an output for each."
            raise FedworthError(
                f"The test set has the label {strays[0]:g}, but the model's classes are "
                f"0 to {classes - 1}.{cure}"
            )


def _largest(test: TestSet) -> int:
    return max(int(batch.labels.max()) for batch in test.batches)


def _squeezed(shape: Size) -> tuple[int, ...]:
    """The shape of one row, without axes of length 1."""
    return tuple(size for size in shape[1:] if size != 1)
