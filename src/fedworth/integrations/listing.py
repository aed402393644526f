"""The table that says which checkpoint is whose."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fedworth.clients import Spellings
from fedworth.errors import FedworthError
from fedworth.sheets import Sheet, read_sheet

_COLUMNS = {
    "round": ("server round", "round number"),
    "client": ("client id", "client name", "site", "member"),
    "weight": ("examples", "num examples", "samples", "num samples"),
    "file": ("path", "checkpoint", "file name", "file path"),
}
_GLOBAL = ("global", "server", "aggregate")  # in the client column: the server's model after the round
# In the round column: alone for so many rounds, or for as many as the client took part in.
_SOLO = re.compile(r"solo(?:[\s:_-]*[0-9]{1,9})?", re.IGNORECASE)


@dataclass
class ListedRound:
    number: int  # as the listing counts
    files: dict[str, Path] = field(default_factory=dict)  # of every client in `weights`, or of none
    weights: dict[str, float] = field(default_factory=dict)
    aggregate: Path | None = None


@dataclass(frozen=True)
class Listing:
    rounds: list[ListedRound]  # in order
    solos: dict[tuple[str, int], Path]  # by client and rounds trained alone


def read_listing(path: Path) -> Listing:
    """Every file that it names is known to exist."""
    sheet = read_sheet(path, list(_COLUMNS), _COLUMNS)
    _check_spellings(sheet)
    is_solo = np.array([bool(_SOLO.fullmatch(cell)) for cell in sheet.text("round")])
    rounds = _rounds(sheet.only(~is_solo))
    for earlier, later in pairwise(round_.number for round_ in rounds):
        if later != earlier + 1:
            raise FedworthError(
                f"{path} has rounds {earlier} and {later}, but no round {earlier + 1}. "
                "Every round is needed. For one with no replies, list the global model alone."
            )
    if not any(round_.weights for round_ in rounds):
        raise FedworthError(f"{path} lists no clients in any round.")
    return Listing(rounds, _solos(sheet.only(is_solo), rounds))


def _check_spellings(sheet: Sheet) -> None:
    spellings = Spellings()
    for number, client in zip(sheet.rows, sheet.text("client"), strict=True):
        if client.casefold() not in _GLOBAL:
            spellings.check([client], f"{sheet.path}, row {number}")
            spellings.add([client])


def _rounds(sheet: Sheet) -> list[ListedRound]:
    clients, weights = sheet.text("client"), sheet.numbers_or_blanks("weight")
    numbers, names = sheet.whole_numbers("round").tolist(), sheet.text("file", required=False)
    rounds: dict[int, ListedRound] = {}
    owners: dict[Path, str] = {}
    for row, (number, client, weight) in enumerate(zip(numbers, clients, weights, strict=True)):
        round_ = rounds.setdefault(number, ListedRound(number))
        if client.casefold() in _GLOBAL:
            if weight:
                cure = "Clear the cell, or rename the client."
                raise sheet.refusal(
                    row, "weight", f"{client!r} marks the server's model, which has none. {cure}"
                )
            if round_.aggregate:
                raise sheet.refusal(row, "client", f"round {number} already has a global model.")
            round_.aggregate = _file(sheet, row, names[row])
            continue
        if client in round_.weights:
            raise sheet.refusal(row, "client", f"round {number} already lists {client!r}.")
        if weight is None or not 0 <= weight < math.inf:
            raise sheet.refusal(
                row, "weight", f"client {client!r} needs a weight of 0 or more in round {number}."
            )
        round_.weights[client] = weight
        if names[row]:
            round_.files[client] = _own_file(
                sheet, row, names[row], f"client {client!r} in round {number}", owners
            )
    for row, (number, name) in enumerate(zip(numbers, names, strict=True)):
        if not name and rounds[number].files:
            raise sheet.refusal(
                row,
                "file",
                f"the cell is empty, but other clients have files in round {number}. Name the file, or clear "
                "theirs too: a round holds every client's model, or none.",
            )
    return [rounds[number] for number in sorted(rounds)]


def _solos(sheet: Sheet, rounds: list[ListedRound]) -> dict[tuple[str, int], Path]:
    joined = Counter(client for round_ in rounds for client in round_.weights)
    solos: dict[tuple[str, int], Path] = {}
    owners: dict[Path, str] = {}
    for row, (cell, client, name) in enumerate(
        zip(*map(sheet.text, ("round", "client", "file")), strict=True)
    ):
        if client not in joined:
            raise sheet.refusal(
                row,
                "client",
                f"{client!r} takes part in no round. Spell it as there, or remove its solo run.",
            )
        count = int(re.sub("[^0-9]", "", cell) or joined[client])
        if not count:
            raise sheet.refusal(
                row, "round", "a solo run's rounds count from 1. At 0 it is the initial model."
            )
        if (client, count) in solos:
            raise sheet.refusal(row, "round", f"{client!r} already has a solo model after round {count}.")
        owner = f"the solo run of {client!r} after round {count}"
        solos[client, count] = _own_file(sheet, row, name, owner, owners)
    return solos


def _own_file(sheet: Sheet, row: int, name: str, owner: str, owners: dict[Path, str]) -> Path:
    file = _file(sheet, row, name)
    if (first := owners.setdefault(file.resolve(), owner)) != owner:
        raise sheet.refusal(row, "file", f"{name} is already listed for {first}.")
    return file


def _file(sheet: Sheet, row: int, name: str) -> Path:
    """Windows writes backslashes, and macOS spells an accented letter as two characters."""
    if not name:
        raise sheet.refusal(row, "file", "the cell is empty.")
    name = name.replace("\\", "/")
    spellings = (name, normalize("NFC", name), normalize("NFD", name))
    files = [sheet.path.parent / Path(spelling).expanduser() for spelling in spellings]
    if not (found := [file for file in files if file.exists()]):
        raise sheet.refusal(row, "file", f"there is no file {files[0]}.")
    return found[0]
