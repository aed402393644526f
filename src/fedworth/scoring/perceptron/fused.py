"""The perceptron scorer's inner loop for large jobs on the CPU, in one compiled kernel."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedworth.kernels.mixing import TOGETHER, perceptrons, scratch_shapes
from fedworth.kernels.program import WIDTH

Layer = tuple[Tensor, Tensor | None]  # stacked weights and biases
_MOST_ROWS = 256  # in one call of the kernel
_PROJECTED_NUMBERS = 2**19
_OUTPUT_NUMBERS = 2**21  # that the threads make before the metric takes its turn


def fused_outputs(
    features: Sequence[Tensor],
    first: Layer,
    mixing: Tensor | None,
    later: Sequence[Layer],
    only_guesses: bool,
) -> Iterator[tuple[slice, Tensor]]:
    """[models, outputs, rows] for each run of rows in `features`. A later one may overwrite it.

    Without `mixing`, `first` holds the models' own first layers, and not a basis.
    With `only_guesses`, the one output is the best class, and far less goes through memory.
    """
    (rank, units, inputs), models, threads = first[0].shape, len(later[0][0]), torch.get_num_threads()
    widths = (inputs, units, *(weights.shape[1] for weights, _ in later))
    kernel = perceptrons(widths)
    padded = torch.empty(0, rank) if mixing is None else pad(mixing, (0, 0, 0, -models % TOGETHER))
    given = {"mixing": padded.contiguous()}
    for depth, (weights, biases) in enumerate([first, *later]):
        given[f"weights {depth}"] = weights.contiguous()
        given[f"biases {depth}"] = torch.zeros(weights.shape[:2]) if biases is None else biases.contiguous()

    room = max(1, min(_MOST_ROWS, _PROJECTED_NUMBERS // (rank * units)) // WIDTH)
    shapes = scratch_shapes(widths, room, rank)
    scratches = [{name: torch.empty(shape) for name, shape in shapes.items()} for _ in range(threads)]
    runs = [run for batch in features for run in batch.split(room * WIDTH)]
    out_shape = torch.Size([models, 1 if only_guesses else widths[-1], room, WIDTH])
    at_once = min(len(runs), threads * max(1, _OUTPUT_NUMBERS // (threads * out_shape.numel())))
    outs = torch.empty(at_once, *out_shape)

    def work(thread: int, jobs: list[tuple[Tensor, Tensor]]) -> None:
        for run, out in jobs[thread::threads]:
            kernel(given | scratches[thread] | {"features": _in_blocks(run), "out": out})

    rows = slice(0, 0)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(runs), at_once):
            jobs = list(zip(runs[start:], outs, strict=False))
            list(pool.map(work, range(threads), [jobs] * threads))
            for run, out in jobs:
                rows = slice(rows.stop, rows.stop + len(run))
                yield rows, out.flatten(2)[:, :, : len(run)]


def _in_blocks(rows: Tensor) -> Tensor:
    lacking = -len(rows) % WIDTH
    return (pad(rows, (0, 0, 0, lacking)) if lacking else rows).contiguous().view(-1, WIDTH, rows.shape[1])
