"""What a run's files say besides their tensors. It is inside them, so the fingerprint covers it."""

from typing import Annotated

from pydantic import Field

from fedworth.clients import Client
from fedworth.files import Record
from fedworth.run.manifest import Sha256
from fedworth.run.servers import AnyRule, FedAvg


class RunHeader(Record):
    server: AnyRule = FedAvg()
    policy: Sha256 | None = None


class RoundHeader(Record):
    weights: list[tuple[Client, Annotated[float, Field(ge=0)]]]  # in the order of the file's slots
    authenticated: list[Client] | None = None
    fresh_server: bool = False
    skipped: int = 0
    computed: bool = False
