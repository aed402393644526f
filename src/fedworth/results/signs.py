"""Warning signs, as a result stores them."""

from typing import Literal, get_args

from fedworth.clients import Client
from fedworth.files import Record

SoloKind = Literal["solo-missing", "solo-late", "solo-copy"]


class Sign(Record):
    """Something in a client's recorded updates or solo run that deserves a look."""

    client: Client
    kind: Literal[
        "no-update",
        "unproven",
        "echo",
        "copy",
        SoloKind,
        "weight-jump",
        "weight-outlier",
        "non-finite",
        "site-bias",
    ]
    evidence: str  # names no other client, so the client's own statement can show it
    other: Client | None = None  # whose updates it matches
    no_training: bool = False  # the client shows no training of its own, so paying it takes a decision
    unchanged: bool = False  # it sent the global model back in every round
    noisy_solo: bool = False  # its solo run is as noisy as its updates, as under strong privacy

    @property
    def is_about_solo(self) -> bool:
        return self.kind in get_args(SoloKind)

    @property
    def can_stop_pay(self) -> bool:
        return self.no_training or self.is_about_solo

    def __str__(self) -> str:
        other = "" if self.other is None else f" The other is {self.other}."
        return f"{self.client} {self.evidence}{other}"
