"""What a valuation found."""

import math
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field, model_validator

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.files import Document, PathLike, Record, check_writable, write_atomically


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


class Result(Document, Provenance):
    """Shapley values with their intervals, and how they were made."""

    FORMAT: ClassVar[str] = "fedworth result"
    VERSION: ClassVar[int] = 1

    estimator: str
    settings: dict[str, int | float]  # the estimator's
    budget: int | None
    precision: float | None
    seed: int
    evaluations: int  # distinct coalitions scored
    permutations: int | None  # sampled, by the estimators that sample them
    converged: bool  # False if the estimator stopped short of its precision or its stopping rule
    pot_noise: float | None  # 95% sure that sampling moved no more of a pot than this
    nobody: float  # U(nobody)
    everyone: float  # U(everyone)
    members: tuple[Member, ...]
    # Each coalition scored, in hexadecimal: bit i, from the lowest, is member i.
    utilities: dict[str, float] = Field(repr=False)

    @model_validator(mode="after")
    def _names_each_client_once(self) -> Self:
        if len(self.values) != len(self.members):
            raise ValueError("a client is listed twice")
        return self

    @property
    def values(self) -> dict[Client, float]:
        """Each client's Shapley value, in the metric's units."""
        return {member.client: member.value for member in self.members}

    @property
    def intervals(self) -> dict[Client, tuple[float, float]]:
        """The 95% interval of each value."""
        return {member.client: member.interval for member in self.members}

    @property
    def shares(self) -> dict[Client, float]:
        """Each value over the sum of all values. A share can be negative."""
        self.check_gain()
        return {member.client: member.share.value for member in self.members if member.share}

    @property
    def share_intervals(self) -> dict[Client, tuple[float, float]]:
        self.check_gain()
        return {member.client: member.share.interval for member in self.members if member.share}

    @property
    def by_class(self) -> dict[Client, dict[int, float]]:
        """Each value split by the test rows' class. Empty for regression and for your own metric."""
        return {member.client: member.by_class for member in self.members}

    @property
    def by_round(self) -> dict[Client, dict[int, float]]:
        """Each value split by round. Empty unless the game is `mr` or `gtg`."""
        return {member.client: member.by_round for member in self.members}

    @property
    def progress(self) -> str:
        """How the metric moved, in words."""
        sign = 1 if self.higher_is_better else -1
        before, after = sign * self.nobody, sign * self.everyone
        return f"{self.metric or 'the utility'} went from {before:z.4g} to {after:z.4g}"

    def check_gain(self) -> None:
        """Refuse unless the clients together gained something that can be shared."""
        if self.everyone <= self.nobody:
            subject = (
                "The run did not improve the model" if self.game else "The clients gained nothing together"
            )
            raise FedworthError(f"{subject}: {self.progress}. There are values, but no shares or payouts.")
        if math.fsum(self.values.values()) <= 0:
            raise FedworthError(
                f"The values from the estimator {self.estimator} do not sum to a gain, so there are no "
                "shares or payouts. Use the estimator auto."
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        with refusing(f"Cannot write {path}", OSError):
            check_writable(Path(path), overwrite)
            write_atomically(Path(path), self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.read(Path(path))
