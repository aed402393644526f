"""The list of a run's files. A round or a solo model exists once the manifest lists it."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, StringConstraints, model_validator

from fedworth.clients import Client
from fedworth.errors import FedworthError, refusing
from fedworth.files import Document

MANIFEST = "manifest.json"
INITIAL = "initial.safetensors"
SIMULATION = "simulation.safetensors"
LOCK = ".recording"
INCOMPLETE = "incomplete.txt"  # present once recording has failed, and says why
AGGREGATE = "aggregate"  # in a round's file, beside the clients' slots 0, 1, ...
_ROUND = re.compile(r"round-([0-9]+)\.safetensors")
_SOLO = re.compile(r"solo-[0-9a-f]{24}-[0-9]+\.safetensors")

Sha256 = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


def round_file(number: int) -> str:
    return f"round-{number:05}.safetensors"


def solo_file(client: Client, rounds: int) -> str:
    """Any client's name makes a safe file name, and the order of adding changes none."""
    return f"solo-{hashlib.sha256(json.dumps(client).encode()).hexdigest()[:24]}-{rounds:05}.safetensors"


def solo_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if _SOLO.fullmatch(name)]


class Manifest(Document):
    FORMAT: ClassVar[str] = "fedworth run"
    VERSION: ClassVar[int] = 2

    rounds: int
    sha256: dict[str, Sha256]  # in the order in which the files were added
    # The first version that can hold the run, so that older releases open whatever they would read rightly.
    version: int = Field(1, exclude=True)

    @property
    def format_version(self) -> int:
        return self.version

    @classmethod
    def upgraded(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return fields | {"version": version}

    def adding(self, name: str, digest: str, version: int) -> Self:
        """The manifest with one more file, which needs format `version`."""
        return self.model_copy(
            update={
                "rounds": self.rounds + bool(_ROUND.fullmatch(name)),
                "sha256": self.sha256 | {name: digest},
                "version": max(self.version, version),
            }
        )

    @model_validator(mode="after")
    def _lists_the_expected_files(self) -> Self:
        # This also keeps a manifest from naming a path outside its folder.
        listed = self.sha256.keys() - {SIMULATION, *solo_files(self.sha256)}
        if self.rounds != len(listed) - 1 or listed != {INITIAL, *map(round_file, range(1, len(listed)))}:
            raise ValueError(f"it must list {INITIAL} and one file for each of {self.rounds} rounds")
        return self

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of what `sha256sum *.safetensors` prints in the folder."""
        lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(self.sha256.items()))
        return hashlib.sha256(lines.encode()).hexdigest()

    def only(self, names: Collection[str]) -> Self:
        """The manifest without the rounds and solo models that are not among `names`."""
        kept = {n: digest for n, digest in self.sha256.items() if n in names or n in (INITIAL, SIMULATION)}
        return self.model_copy(update={"sha256": kept, "rounds": len(list(filter(_ROUND.fullmatch, kept)))})

    def lineage(self) -> tuple[str, ...]:
        """Half the fingerprint that the run had after each round, leaving out its solo models."""

        def line(name: str) -> bytes:
            return f"{self.sha256[name]}  {name}\n".encode() if name in self.sha256 else b""

        running, found = hashlib.sha256(line(INITIAL)), []
        for number in range(1, self.rounds + 1):
            running.update(line(round_file(number)))
            whole = running.copy()
            whole.update(line(SIMULATION))
            found.append(whole.hexdigest()[:32])
        return tuple(found)

    @classmethod
    def of(cls, folder: Path) -> Self:
        with refusing(f"Cannot read the run {folder}", OSError):
            if not folder.is_dir():
                raise FedworthError(
                    f"There is no run at {folder}: a run is the folder that a Recorder wrote."
                )
            if not (folder / MANIFEST).exists():
                raise FedworthError(f"{folder} is not a run, or is damaged: it has no {MANIFEST}.")
            names = [path.name for path in folder.iterdir()]
        manifest = cls.read(folder / MANIFEST)
        on_disk = max((int(match[1]) for match in map(_ROUND.fullmatch, names) if match), default=0)
        # A crash leaves at most one round and one solo model unlisted.
        if len(unlisted := set(solo_files(names)) - manifest.sha256.keys()) > 1:
            raise FedworthError(
                f"The run {folder} is damaged: it holds {len(unlisted)} solo models that its manifest "
                f"lacks. Restore the newest {MANIFEST}."
            )
        if on_disk > manifest.rounds + 1:
            raise FedworthError(
                f"The run {folder} is damaged: it holds round {on_disk}, but its manifest stops at "
                f"round {manifest.rounds}. Restore the newest {MANIFEST}."
            )
        return manifest
