"""Quicker ways to run a model. Each is kept only if it gives the same outputs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Batch
from fedworth.scoring.model import agree
from fedworth.scoring.module.group_norm import NarrowGroupNorm
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.op_recorder import OpRecorder

# An activation much larger than this leaves the cache, and its memory is mapped anew for every batch.
_CACHED_NUMBERS = 2**20
_LEAST_ROWS = 8


def tune(network: Network, batch: Batch) -> None:
    if any(isinstance(module, nn.Conv2d) for module in network.module.modules()):
        # Convolutions and pooling are much quicker with the channels innermost.
        lay_out = partial(_lay_out, network.module)
        _try(
            network,
            batch.first(4),
            partial(lay_out, torch.channels_last),
            partial(lay_out, torch.contiguous_format),
        )
        if network.device.type == "cpu" and (
            norms := [*filter(NarrowGroupNorm.suits, network.module.modules())]
        ):
            recast = partial(_recast, norms)
            _try(network, batch.first(4), partial(recast, NarrowGroupNorm), partial(recast, nn.GroupNorm))
    fit_to_cache(network, batch)


def fit_to_cache(network: Network, batch: Batch) -> None:
    divisible = batch.divisible and len(batch) > _LEAST_ROWS
    if (
        network.device.type == "cpu"
        and divisible
        and (rows := _cached_rows(network, batch.first(4))) < len(batch)
    ):
        limit = partial(setattr, network, "rows_at_once")
        _try(network, batch.first(2 * rows), partial(limit, rows), partial(limit, None))


def _try(network: Network, sample: Batch, change: Callable[[], None], undo: Callable[[], None]) -> None:
    with network.fixed_randomness():
        expected = network(sample)
        try:
            change()
            if agree(network(sample), expected):
                return
        except FedworthError:
            pass  # as when `view` refuses another layout
    undo()


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and isinstance(module.weight, nn.Parameter):
            # `to` would leave a weight with a single input channel as it is.
            module.weight.data = torch.empty_like(module.weight, memory_format=layout).copy_(
                module.weight.data
            )


def _recast(layers: list[nn.Module], kind: type[nn.Module]) -> None:
    for layer in layers:
        layer.__class__ = kind


def _cached_rows(network: Network, sample: Batch) -> int:
    with network.fixed_randomness(), OpRecorder() as recorder:
        network(sample)
    widths = [
        shape[1:].numel() for call in recorder.calls for shape in call.made if shape[:1] == (len(sample),)
    ]
    # Every batch reads all the weights, so a large model wants larger batches.
    room = max(_CACHED_NUMBERS, sum(tensor.numel() for tensor in network.module.parameters()) // 4)
    return max(_LEAST_ROWS, room // max([1, *widths]))
