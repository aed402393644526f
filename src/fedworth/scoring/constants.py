"""Predictions that need no model: the same outputs for every input."""

import torch
from torch import Tensor

from fedworth.scoring.reading import IGNORED
from fedworth.scoring.task import Task

_SAMPLE = 2**20  # items that a median is taken from


def constant_outputs(task: Task, extremes: bool) -> Tensor:
    """[candidates, channels], of which one is the best constant.

    For classifiers they are the classes' frequencies and, with `extremes`, yes or no to everything.
    Otherwise they are the mean and the median.
    """
    layout = task.layout
    if not layout.classifier:
        total = sum(targets.labels.double().sum(1) for targets in task.targets())
        stride = 1 + task.starts[-1] // _SAMPLE
        sample = torch.cat([targets.labels[:, ::stride] for targets in task.targets()], dim=1)
        candidates = torch.stack([torch.as_tensor(total) / task.starts[-1], sample.double().median(1).values])
        return candidates[:, : layout.channels].to(task.dtype)

    exclusive = layout.exclusive
    counts = torch.zeros(layout.channels * (1 if exclusive else 2), dtype=torch.float64, device=task.device)
    for labels, *_ in task.targets():
        if exclusive:
            counts += labels[0].bincount(minlength=layout.channels)
        else:
            counts += torch.cat([(labels == 0).sum(1), ((labels != 0) & (labels != IGNORED)).sum(1)])
    totals = counts.sum() if exclusive else counts.view(2, -1).sum(0).repeat(2)
    chances = (counts / totals.clamp_min(1))[None]
    if extremes:
        both = torch.eye(2).repeat_interleave(layout.channels, 1)
        chances = torch.cat([chances, (torch.eye(layout.channels) if exclusive else both).to(chances)])
    return task.from_chances(chances, 1).to(task.dtype)
