"""The records that a result is made of."""

import math

from fedworth.clients import Client
from fedworth.files import Record


class Estimate(Record):
    """A figure with its 95% margins: each is half the interval that one source of noise would give."""

    value: float
    sampling: float  # from scoring only some coalitions
    test_set: float  # from testing on only some rows

    @property
    def interval(self) -> tuple[float, float]:
        margin = math.hypot(self.sampling, self.test_set)
        return self.value - margin, self.value + margin


class Member(Estimate):
    """A client's Shapley value, and where it came from."""

    client: Client
    share: Estimate | None  # None if there is no gain to share
    by_class: dict[int, float]
    by_round: dict[int, float]


class Attendance(Record):
    """How a client id took part in the run."""

    client: Client
    member: Client  # who is paid for it
    rounds: tuple[int, ...]
    weight: float  # its median
    counted: bool = True  # whether its weight was ever above zero


class Provenance(Record):
    """What a game was played on. A plain utility function has none of this."""

    game: str | None = None
    metric: str | None = None
    higher_is_better: bool = True  # if not, a utility is minus the metric
    run: str | None = None  # its fingerprint
    test_rows: int | None = None
    evaluator: str | None = None
    device: str | None = None
    notes: tuple[str, ...] = ()
