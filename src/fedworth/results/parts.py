"""The records that a result is made of."""

import math
from collections.abc import Callable, Iterable

from pydantic import Field

from fedworth.clients import Client
from fedworth.files import Record


class Estimate(Record):
    """A figure with its 95% margins: each is half the interval that one source of error would give."""

    value: float
    sampling: float  # from scoring only some coalitions
    test_set: float  # from testing on only some rows
    method: float = 0  # from predicting coalitions' scores in place of retraining them

    @property
    def margin(self) -> float:
        return math.hypot(self.sampling, self.test_set, self.method)

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.margin, self.value + self.margin


class Member(Estimate):
    """A client's Shapley value, and where it came from."""

    client: Client
    share: Estimate | None  # None if there is no gain to share
    by_class: dict[int, float]
    by_round: dict[int, float]
    by_site: dict[str, float] = Field(default_factory=dict)
    alone: float | None = None  # the utility of its solo run
    alone_is_estimate: bool = False  # for a payee of several ids, which never trained as one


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
    revision: int | None = None  # of the game's method
    metric: str | None = None
    metric_built_in: bool | None = None  # None in format version 1
    baseline: str | float | None = None  # None in format version 1, where it was the initial model
    initial: float | None = None  # the initial model's utility
    higher_is_better: bool = True  # if not, a utility is minus the metric
    run: str | None = None  # its fingerprint
    test_sha256: str | None = None
    test_rows: int | None = None
    # For each size of coalition from 2 up, if its rows were sampled: the deviation that one row would give.
    row_spreads: tuple[float, ...] | None = None
    evaluator: str | None = None
    device: str | None = None
    notes: tuple[str, ...] = ()


def figure_format(members: Iterable[Member]) -> Callable[[float], str]:
    """Enough decimals for three digits of the largest value, whatever the metric's scale."""
    largest = max(abs(member.value) for member in members) or 1
    decimals = max(4 if largest < 1 else 0, 2 - math.floor(math.log10(largest)))
    return lambda number: f"{number:z,.{decimals}f}"
