"""The perceptron scorer's inner loop for large jobs on the CPU, in one compiled kernel."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedworth.kernels.mixing import TOGETHER, outputs
from fedworth.kernels.simd import WIDTH

Layer = tuple[Tensor, Tensor | None]  # stacked weights and biases
_ROWS_PER_THREAD = 256


def fused_outputs(
    features: Tensor, first: Layer, mixing: Tensor, later: Sequence[Layer], only_guesses: bool
) -> Iterator[tuple[slice, Tensor]]:
    """[models, outputs, rows] for each run of rows. The tensor is used again for the next.

    With `only_guesses`, the one output is the best class, and far less goes through memory.
    """
    units, models, threads = first[0].shape[1], len(mixing), torch.get_num_threads()
    basis = _in_fours(_with_bias(first).transpose(0, 1).flatten(0, 1)).numpy()
    mixing_ = pad(mixing, (0, 0, 0, -models % TOGETHER)).contiguous().numpy()
    layers = tuple(_in_fours(_with_bias(layer)).numpy() for layer in later)
    widest = max(layer.shape[1] for layer in layers) + 1
    heights = features.shape[1] + 1, len(basis), TOGETHER * (units + 1), widest, widest
    # Made by torch, which aligns them to cache lines. The rows that are never written meet the biases.
    scratches = [tuple(torch.ones(height, WIDTH).numpy() for height in heights) for _ in range(threads)]
    width = later[-1][0].shape[1]
    classes, width, each = (width, 1, 16 * _ROWS_PER_THREAD) if only_guesses else (0, width, _ROWS_PER_THREAD)
    step = min(threads * each, len(features))
    buffer = torch.empty(models, width, step)

    def work(thread: int, rows: Tensor) -> None:
        for at in range(thread * WIDTH, len(rows), threads * WIDTH):
            block = rows[at : at + WIDTH].numpy()
            outputs(
                block,
                basis,
                mixing_,
                layers,
                scratches[thread],
                classes,
                buffer[:, :, at : at + len(block)].numpy(),
            )

    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(features), step):
            rows = features[start : start + step]
            list(pool.map(work, range(threads), [rows] * threads))
            yield slice(start, start + len(rows)), buffer[:, :, : len(rows)]


def _with_bias(layer: Layer) -> Tensor:
    weights, biases = layer
    return pad(weights, (0, 1)) if biases is None else torch.cat([weights, biases[:, :, None]], dim=2)


def _in_fours(weights: Tensor) -> Tensor:
    return pad(weights, (0, 0, 0, -weights.shape[-2] % 4)).contiguous()
