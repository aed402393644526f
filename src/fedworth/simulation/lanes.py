"""Many small training steps on a GPU, which would otherwise spend its time waiting for Python."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedworth.simulation.training import Step


class Lane:
    """A CUDA stream, whose work runs beside that of other lanes. It records a step once and replays it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # kept, so that later graphs can use its memory

    @contextmanager
    def entered(self) -> Iterator[None]:
        """What is done inside follows all that the caller has done so far."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """What the caller does next follows all that the lane has been given."""
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def repeat(self, step: Step, batches: Iterable[Tensor]) -> None:
        """Take a step on each batch. Those of another size than the first go the slow way."""
        graph, slot = None, None
        for rows in batches:
            if slot is None:
                step(slot := rows.clone())  # which also makes the optimiser's state
            elif rows.shape != slot.shape:
                step(rows)
            else:
                graph = graph or self._record(step, slot)
                slot.copy_(rows)
                graph.replay()

    def _record(self, step: Step, slot: Tensor) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph() would wait for every other lane.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
        try:
            step(slot)
        finally:
            graph.capture_end()
        self._first = self._first or graph
        return graph
