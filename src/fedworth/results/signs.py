"""Warning signs, as a result stores them."""

from typing import Literal

from fedworth.clients import Client
from fedworth.files import Record


class Sign(Record):
    """Something in a client's recorded updates that deserves a look."""

    client: Client
    kind: Literal["no-update", "echo", "copy", "weight-jump", "weight-outlier"]
    evidence: str  # names no other client, so the client's own statement can show it
    other: Client | None = None  # whose updates it matches
    no_training: bool = False  # the client shows no training of its own, so paying it takes a decision

    def __str__(self) -> str:
        other = "" if self.other is None else f" The other is {self.other}."
        return f"{self.client} {self.evidence}{other}"
