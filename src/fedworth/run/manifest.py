"""The list of a run's files. A round exists once the manifest lists it."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import StringConstraints, model_validator

from fedworth.errors import FedworthError, refusing
from fedworth.files import Document

MANIFEST = "manifest.json"
INITIAL = "initial.safetensors"
SIMULATION = "simulation.safetensors"
LOCK = ".recording"
INCOMPLETE = "incomplete.txt"  # present once recording has failed, and says why
AGGREGATE = "aggregate"  # in a round's file, beside the clients' slots 0, 1, ...
_ROUND = re.compile(r"round-([0-9]+)\.safetensors")

Sha256 = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


def round_file(number: int) -> str:
    return f"round-{number:05}.safetensors"


def last_round_on_disk(folder: Path) -> int:
    matches = (_ROUND.fullmatch(path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


class Manifest(Document):
    FORMAT: ClassVar[str] = "fedworth run"
    VERSION: ClassVar[int] = 1

    rounds: int
    sha256: dict[str, Sha256]

    @model_validator(mode="after")
    def _lists_the_expected_files(self) -> Self:
        # This also keeps a manifest from naming a path outside its folder.
        listed = self.sha256.keys() - {SIMULATION}
        if self.rounds != len(listed) - 1 or listed != {INITIAL, *map(round_file, range(1, len(listed)))}:
            raise ValueError(f"it must list {INITIAL} and one file for each of {self.rounds} rounds")
        return self

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of what `sha256sum *.safetensors` prints in the folder."""
        lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(self.sha256.items()))
        return hashlib.sha256(lines.encode()).hexdigest()

    @classmethod
    def of(cls, folder: Path) -> Self:
        with refusing(f"Cannot read the run {folder}", OSError):
            if not folder.is_dir():
                raise FedworthError(
                    f"There is no run at {folder}: a run is the folder that a Recorder wrote."
                )
            if not (folder / MANIFEST).exists():
                raise FedworthError(f"{folder} is not a run, or is damaged: it has no {MANIFEST}.")
            on_disk = last_round_on_disk(folder)
        manifest = cls.read(folder / MANIFEST)
        # A crash leaves at most one round unlisted.
        if on_disk > manifest.rounds + 1:
            raise FedworthError(
                f"The run {folder} is damaged: it holds round {on_disk}, but its manifest stops at "
                f"round {manifest.rounds}. Restore the newest {MANIFEST}."
            )
        return manifest
