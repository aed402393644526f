"""What a user states about a model where it cannot be told. A result keeps it, for `verify`."""

from typing import Any, Literal

from pydantic import ValidationError, field_validator

from fedworth.errors import FedworthError
from fedworth.files import Record

ClassAxis = int | Literal["none"] | None


class ModelOptions(Record):
    """`fedworth.value` describes each."""

    class_axis: ClassAxis = None
    output: str | None = None
    buffers: tuple[str, ...] | None = None
    output_layer: tuple[str, ...] | None = None
    as_given: tuple[str, ...] = ()
    without_sites: tuple[str, ...] = ()

    @classmethod
    def of(cls, **stated: Any) -> ModelOptions:
        try:
            return cls(**{name: given for name, given in stated.items() if given is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise FedworthError(f"`{first['loc'][0]}` cannot be {first['input']!r}.") from error

    @field_validator("buffers", "output_layer", "as_given", "without_sites", mode="before")
    @classmethod
    def _names(cls, given: Any) -> Any:
        if given is None or isinstance(given, bool):
            return given
        return (str(given),) if isinstance(given, str | int) else tuple(map(str, given))

    @field_validator("output", mode="before")
    @classmethod
    def _name(cls, given: Any) -> Any:
        return str(given) if isinstance(given, int) else given
