"""The update matrix of a run on disk."""

from collections.abc import Iterator, Sequence

import torch

from fedworth.run import Run
from fedworth.updates.matrix import BLOCK_NUMBERS, EXACT_ROWS, Block, UpdateMatrix


class RecordedUpdates(UpdateMatrix):
    """The initial model, then round by round the server's step and each client's update.

    With `differences=False` the rows are the models themselves, not their changes.
    """

    def __init__(self, run: Run, keys: Sequence[str], dtype: torch.dtype, differences: bool = True) -> None:
        rows = 1 + sum(1 + len(round_.weights) * round_.has_models for round_ in run.rounds)
        super().__init__(rows, {key: run.shapes[key] for key in keys}, dtype)
        self._run, self._differences = run, differences

    def blocks(self, keys: Sequence[str]) -> Iterator[Block]:
        for group in self._groups(keys):
            yield from self._read(group)

    def _groups(self, keys: Sequence[str]) -> Iterator[dict[str, slice]]:
        """The columns to read in each pass over the files."""
        # Each pass opens every file. But saved results depend on a sketch, and that on where the cuts fall.
        blocks = 2 if self.rows <= EXACT_ROWS else 1
        width = max(4096, blocks * BLOCK_NUMBERS // self.rows)
        group: dict[str, slice] = {}
        room = width
        for key in keys:
            start, size = 0, self.shapes[key].numel()
            while start < size:
                taken = min(room, size - start)
                group[key] = slice(start, start + taken)
                start, room = start + taken, room - taken
                if not room:
                    yield group
                    group, room = {}, width
        if group:
            yield group

    def _read(self, group: dict[str, slice]) -> Iterator[Block]:
        initial = self._run.initial()
        vectors = {
            key: torch.empty(self.rows, cut.stop - cut.start, dtype=self.dtype) for key, cut in group.items()
        }
        for key, columns in group.items():
            vectors[key][0] = initial[key].reshape(-1)[columns]
        filled = dict.fromkeys(group, 1)
        for step in self._run.steps(list(group)):
            key, columns = step.key, group[step.key]
            rows = vectors[key][filled[key] : filled[key] + 1 + len(step.sent)]
            for row, tensor in zip(rows, [step.after, *step.sent], strict=True):
                row.copy_(tensor.reshape(-1)[columns])
            if self._differences:
                rows -= step.before.reshape(-1)[columns].to(self.dtype)
            filled[key] += len(rows)
        for key, columns in group.items():
            yield Block(key, columns, vectors[key])
