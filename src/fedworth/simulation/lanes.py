"""Many small training steps on a GPU, which would otherwise spend its time waiting for Python."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap, zip_longest

import torch
from torch import Tensor

from fedworth.simulation.training import Step

Course = tuple[Step, Iterable[Tensor]]  # a step, and the rows of each batch to take it on
_LANES = 4


class Lanes:
    """CUDA streams, whose work runs side by side."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lanes = device, [_Lane(device) for _ in range(_LANES)]

    def run(self, courses: Sequence[Course]) -> None:
        """To the caller, it is as if they had run on its own stream."""
        caller, queues = torch.cuda.current_stream(self._device), []
        for number, lane in enumerate(self._lanes):
            lane.stream.wait_stream(caller)
            queues.append(chain.from_iterable(starmap(lane.steps, courses[number :: len(self._lanes)])))
        try:
            # In turns, since a stream's queue is short, and filling one would leave the others idle.
            for _ in zip_longest(*queues):
                pass
        finally:
            for lane in self._lanes:
                caller.wait_stream(lane.stream)


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # kept, so that later graphs can use its memory

    def steps(self, step: Step, batches: Iterable[Tensor]) -> Iterator[None]:
        """Yields after each. It is recorded once, and replayed for every batch of the first one's size."""
        graph, slot = None, None
        for rows in batches:
            with torch.cuda.stream(self.stream):
                if slot is None:
                    step(slot := rows.clone())  # which also makes the optimiser's state
                elif rows.shape != slot.shape:
                    step(rows)
                else:
                    graph = graph or self._record(step, slot)
                    slot.copy_(rows)
                    graph.replay()
            yield

    def _record(self, step: Step, slot: Tensor) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph() would wait for every other lane.
        graph = torch.cuda.CUDAGraph()
        # Relaxed, or the garbage collector would spoil the recording by freeing an old graph.
        graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="relaxed")
        try:
            step(slot)
        finally:
            graph.capture_end()
        self._first = self._first or graph
        return graph
