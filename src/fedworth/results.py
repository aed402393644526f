"""What a valuation found."""

import math
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.files import Document, PathLike, Record, check_writable, write_atomically


class Member(Record):
    client: Client
    value: float
    interval: tuple[float, float]


class Provenance(Record):
    """What a game was played on. A plain utility function has none of this."""

    game: str | None = None
    metric: str | None = None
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
    seed: int
    evaluations: int  # distinct coalitions scored
    nobody: float  # U(nobody)
    everyone: float  # U(everyone)
    members: tuple[Member, ...]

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
        total = math.fsum(self.values.values())
        return {client: value / total for client, value in self.values.items()}

    def check_gain(self) -> None:
        """Refuse unless the clients together gained something that can be shared."""
        if self.everyone <= self.nobody:
            subject = (
                "The run did not improve the model" if self.run else "The clients gained nothing together"
            )
            raise FedworthError(
                f"{subject}: {self.metric or 'the utility'} went from {self.nobody:.4g} to "
                f"{self.everyone:.4g}. There are values, but no shares or payouts."
            )
        if math.fsum(self.values.values()) <= 0:
            raise FedworthError("The values do not sum to a gain, so there are no shares or payouts.")

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        with refusing(f"Cannot write {path}", OSError):
            check_writable(Path(path), overwrite)
            write_atomically(Path(path), self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.read(Path(path))
