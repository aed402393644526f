"""Files that survive a crash, and the versioned JSON documents stored in them."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedworth.errors import FedworthError, refusing

PathLike = str | os.PathLike[str]
# What an interrupted write leaves behind. The safetensors library uses the same prefix.
SCRATCH_PREFIX = ".tmp"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Return once the file and its name are on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, text: str) -> None:
    """Leave the old contents or the new, never a part. Only the owner may read the file."""
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=SCRATCH_PREFIX)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        Path(scratch).replace(path)
    finally:
        Path(scratch).unlink(missing_ok=True)
    flush(path)


def check_temporary_room(size: float) -> None:
    """OSError if a temporary file of `size` bytes would take over half of the free space."""
    if 2 * size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise OSError("There is too little room for temporary files.")


def check_writable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise FedworthError(f"{path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise FedworthError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not overwrite:
        raise FedworthError(f"{path} already exists. Choose another name, or ask to overwrite it.")


def save_text(path: PathLike, text: str, overwrite: bool) -> None:
    with refusing(f"Cannot write {path}", OSError):
        check_writable(Path(path), overwrite)
        write_atomically(Path(path), text)


class Record(BaseModel):
    """A part of a stored document."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Record):
    """A JSON file that opens with the name and version of its format. Versions 1 to VERSION are read."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    @property
    def format_version(self) -> int:
        """The version that it is written as."""
        return self.VERSION

    @classmethod
    def upgraded(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        """The fields of a file of any readable version, as this class has them."""
        return fields

    def to_json(self) -> str:
        header = {"format": self.FORMAT, "format_version": self.format_version}
        return json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        with refusing(f"Cannot read {path}", OSError):
            content = path.read_bytes()
        with refusing(f"{path} is damaged, or is not a {cls.FORMAT}", ValueError, RecursionError):
            fields = json.loads(content)
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise FedworthError(f"{path} is not a {cls.FORMAT}.")
        version = fields.pop("format_version", None)
        if isinstance(version, int) and version > cls.VERSION:
            raise FedworthError(
                f"{path} has format version {version}, newer than the version {cls.VERSION} "
                "that this release reads. Upgrade fedworth."
            )
        if type(version) is not int or version < 1:
            raise FedworthError(f"{path} is damaged: {version!r} is not a format version.")
        try:
            return cls.model_validate(cls.upgraded(fields, version))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "contents"
            raise FedworthError(f"{path} is damaged: {place}: {first['msg']}.") from error
