"""The table that says which checkpoint is whose."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

from fedworth.errors import FedworthError
from fedworth.sheets import read_sheet

_COLUMNS = {
    "round": ("server round", "round number"),
    "client": ("client id", "client name", "site", "member"),
    "weight": ("examples", "num examples", "samples", "num samples"),
    "file": ("path", "checkpoint", "file name", "file path"),
}
_GLOBAL = ("global", "server", "aggregate")  # in the client column: the server's model after the round


@dataclass
class ListedRound:
    number: int  # as the listing counts
    files: dict[str, Path] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    aggregate: Path | None = None


def read_listing(path: Path) -> list[ListedRound]:
    """The rounds in order. Every file is known to exist."""
    sheet = read_sheet(path, list(_COLUMNS), _COLUMNS)
    clients, weights = sheet.text("client"), sheet.numbers_or_blanks("weight")
    rounds: dict[int, ListedRound] = {}
    spellings: dict[str, str] = {}
    owners: dict[Path, str] = {}
    for row, (number, name) in enumerate(
        zip(sheet.whole_numbers("round").tolist(), sheet.text("file"), strict=True)
    ):
        round_, client, weight = rounds.setdefault(number, ListedRound(number)), clients[row], weights[row]
        file = _find(path.parent, name)
        if not file.is_file():
            raise sheet.refusal(row, "file", f"there is no file {file}.")
        if client.casefold() in _GLOBAL:
            if weight:
                cure = "Clear the cell, or rename the client."
                raise sheet.refusal(
                    row, "weight", f"{client!r} marks the server's model, which has none. {cure}"
                )
            if round_.aggregate:
                raise sheet.refusal(row, "client", f"round {number} already has a global model.")
            round_.aggregate = file
            continue
        if (
            first := spellings.setdefault(" ".join(normalize("NFKC", client).casefold().split()), client)
        ) != client:
            raise sheet.refusal(
                row, "client", f"is {client!r} the same as {first!r}? Spell one client one way."
            )
        if client in round_.files:
            raise sheet.refusal(row, "client", f"round {number} already lists {client!r}.")
        if weight is None or not 0 <= weight < math.inf:
            raise sheet.refusal(
                row, "weight", f"client {client!r} needs a weight of 0 or more in round {number}."
            )
        owner = f"client {client!r} in round {number}"
        if (first := owners.setdefault(file.resolve(), owner)) != owner:
            raise sheet.refusal(row, "file", f"{name} is already listed for {first}.")
        round_.files[client], round_.weights[client] = file, weight
    for earlier, later in pairwise(sorted(rounds)):
        if later != earlier + 1:
            raise FedworthError(
                f"{path} has rounds {earlier} and {later}, but no round {earlier + 1}. "
                "Every round is needed. For one with no replies, list the global model alone."
            )
    return [rounds[number] for number in sorted(rounds)]


def _find(folder: Path, name: str) -> Path:
    """Windows writes backslashes, and macOS spells an accented letter as two characters."""
    name = name.replace("\\", "/")
    files = [
        folder / Path(each).expanduser() for each in (name, normalize("NFC", name), normalize("NFD", name))
    ]
    return next((file for file in files if file.is_file()), files[0])
