"""Which of a run's tensors are parameters, buffers and the output layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class TensorRoles:
    """Only tensors that training changed are listed, and tied weights only once."""

    parameters: list[str]
    buffers: list[str]  # statistics, which are averaged and not trained
    dtype: torch.dtype  # to compute in
    output_layer: Mapping[str, int] = field(default_factory=dict)  # key: its axis that runs over the outputs
