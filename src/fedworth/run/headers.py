"""What a run's files say besides their tensors. It is inside them, so the fingerprint covers it."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from fedworth.clients import Client
from fedworth.files import Record
from fedworth.run.manifest import Sha256
from fedworth.run.servers import AnyRule, FedAvg, Other


class Header(Record):
    SINCE_VERSION_2: ClassVar[tuple[str, ...]] = ()  # these fields are written only where they are used

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude=self._unused())

    @property
    def version(self) -> int:
        """The first version of the format that can say this."""
        return 1 if self._unused() == set(self.SINCE_VERSION_2) else 2

    def _unused(self) -> set[str]:
        fields = type(self).model_fields
        return {name for name in self.SINCE_VERSION_2 if getattr(self, name) == fields[name].default}


class RunHeader(Header):
    SINCE_VERSION_2: ClassVar[tuple[str, ...]] = ("columns", "classes")

    server: AnyRule = FedAvg()
    policy: Sha256 | None = None
    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None

    @property
    def version(self) -> int:
        return 2 if isinstance(self.server, Other) else super().version


class RoundHeader(Header):
    SINCE_VERSION_2: ClassVar[tuple[str, ...]] = ("has_models", "other_rule")

    weights: list[tuple[Client, Annotated[float, Field(ge=0)]]]  # in the order of the file's slots
    authenticated: list[Client] | None = None
    fresh_server: bool = False
    skipped: int = 0
    computed: bool = False
    has_models: bool = True
    other_rule: bool = False


class SoloHeader(Header):
    client: Client
    rounds: Annotated[int, Field(ge=1)]
    after_round: Annotated[int, Field(ge=0)]

    @property
    def version(self) -> int:
        return 2
