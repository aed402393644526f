"""How a model's outputs line up with the labels.

Metrics see all outputs as [models, channels, items]. An item is a row, a token, a pixel or a voxel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedworth.scoring.inputs import Batch
from fedworth.scoring.reading import IGNORED

_CHUNK = 2**22  # outputs that a metric works on at once, for each model


class Targets(NamedTuple):
    labels: Tensor  # [1, items] of class numbers, or [channels, items] with one for each output
    rows: Tensor  # [items]: the test row of each
    start: int  # the first item's place among all

    def to(self, device: torch.device) -> Targets:
        return Targets(self.labels.to(device), self.rows.to(device), self.start)


@dataclass(frozen=True)
class OutputLayout:
    channels: int  # outputs for each item
    channels_last: bool = False
    classifier: bool = True  # if not, the labels are numbers to come close to
    class_numbers: bool = False  # an item's label is the number of its class
    one_hot: bool = False  # or it marks one of the channels
    one_item: bool = False  # in each row
    next_token: bool = False
    hard: bool = False  # the model returns class numbers, which stand for one-hot probabilities
    survival: bool = False  # a row has one output, and a time and an event for its label

    @property
    def exclusive(self) -> bool:
        """Whether the channels are classes of which an item has one."""
        return self.class_numbers or self.one_hot

    @property
    def multi_label(self) -> bool:
        """Whether each channel is a question of its own."""
        return self.classifier and self.channels > 1 and not self.exclusive

    def aligned(self, outputs: Tensor) -> Tensor:
        """A batch's outputs, without those that have no label."""
        if self.hard:
            return one_hot(outputs.clamp(0, self.channels - 1), self.channels).float()
        return outputs[:, :-1] if self.next_token else outputs

    def aligned_labels(self, batch: Batch) -> Tensor:
        return batch.labels[:, 1:] if self.next_token else batch.labels

    def by_item(self, outputs: Tensor) -> Tensor:
        """[models, rows, ...] as [models, rows, channels, items in a row]."""
        models, rows = outputs.shape[:2]
        items = outputs.shape[2:].numel() // self.channels
        if self.channels_last:
            return outputs.reshape(models, rows, items, self.channels).mT
        return outputs.reshape(models, rows, self.channels, items)

    def from_items(self, outputs: Tensor, shape: torch.Size) -> Tensor:
        """Undo `by_item`, for a batch whose outputs had `shape`."""
        return (outputs.mT if self.channels_last else outputs).reshape(len(outputs), *shape)

    def labels(self, batch: Batch) -> Tensor:
        """[rows, 1 or channels, items in a row], in the type that they came in."""
        labels = self.aligned_labels(batch)
        if self.survival:
            return labels.reshape(len(labels), -1, 1)
        if self.class_numbers:
            return labels.reshape(len(labels), 1, labels.shape[1:].numel())
        return self.by_item(labels[None])[0]

    def chunks(self, batch: Batch, outputs: Tensor | None, start: int) -> Iterator[tuple[Tensor, Targets]]:
        """A few of the batch's items at a time, without the ignored ones. `outputs` are `by_item`."""
        labels = self.labels(batch)
        outputs = torch.empty(0, *labels.shape) if outputs is None else outputs
        width, room = labels.shape[2], max(1, _CHUNK // self.channels)
        step = max(1, room // max(1, width))
        for row in range(0, len(batch), step):
            for item in range(0, width, room):
                rows, items = slice(row, row + step), slice(item, item + room)
                cut = labels[rows, :, items].to(outputs.device)
                owners = torch.arange(len(cut), device=cut.device).add_(batch.start + row)
                owners = owners.repeat_interleave(cut.shape[2])
                values, cut = (
                    outputs[:, rows, :, items].transpose(1, 2).flatten(2),
                    cut.transpose(0, 1).flatten(1),
                )
                if self.classifier:
                    cut = cut.byte().max(0, keepdim=True).indices if self.one_hot else cut.long()
                    if not (counted := (cut != IGNORED).any(0)).all():
                        values, cut, owners = values.mT[:, counted].mT, cut[:, counted], owners[counted]
                if len(owners):
                    yield values, Targets(cut, owners, start)
                start += len(owners)

    def description(self) -> str:
        """For outputs with many items in a row, where a reader should be able to check it."""
        if not self.classifier:
            return f"The outputs were read as {self.channels:,} number(s) for each position in a row."
        if self.channels == 1:
            return "The outputs were read as one yes-or-no answer for each position in a row."
        kind = "separate labels" if self.multi_label else "classes"
        position = "next token" if self.next_token else "position in a row"
        axis = "the last axis" if self.channels_last else "axis 1"
        return f"The outputs were read as {self.channels:,} {kind} on {axis}, for each {position}."
