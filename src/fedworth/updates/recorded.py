"""The update matrix of a run on disk."""

from collections.abc import Sequence

import torch

from fedworth.run import Run
from fedworth.updates.rounds import RoundIndex
from fedworth.updates.stored import StoredMatrix


class RecordedUpdates(StoredMatrix):
    """The initial model, then round by round the server's step and each client's update.

    With `differences=False` the rows are the models themselves, not their changes.
    """

    def __init__(self, run: Run, keys: Sequence[str], dtype: torch.dtype, differences: bool = True) -> None:
        bases: list[int | None] = [None]
        latest = 0  # the row of the global model
        for round_ in run.rounds:
            step = len(bases)
            bases += [latest if differences else None] * (1 + len(round_.weights) * round_.has_models)
            latest = step
        super().__init__(run.places(keys), bases, {key: run.shapes[key] for key in keys}, dtype)

    def of_round(self, index: RoundIndex) -> StoredMatrix:
        """The rows of `index.alone()`, which are read from two files however long the run is."""
        rows = [self.bases[index.step] or 0, index.step, *index.updates.tolist()]
        places = {key: [own[row] for row in rows] for key, own in self.places.items()}
        return StoredMatrix(places, [None, *[0] * (len(rows) - 1)], self.shapes, self.dtype)
