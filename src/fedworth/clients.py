"""How clients are named and ordered."""

import re
from collections.abc import Iterable
from numbers import Integral
from unicodedata import category, normalize

from fedworth.errors import FedworthError
from fedworth.text import checked_text

Client = str | int


def as_client(name: object) -> Client:
    if isinstance(name, Integral):
        return int(name)
    if not isinstance(name, str) or not name.strip():
        raise FedworthError(f"A client is named by text or a whole number, not {name!r}.")
    return checked_text("A client's name", name)


def as_read(client: Client) -> str:
    """What is left of a name without case, spacing, invisible marks and the way its letters are encoded."""
    visible = "".join(character for character in str(client) if category(character) != "Cf")
    return " ".join(normalize("NFKC", normalize("NFKC", visible).casefold()).split())


class Spellings:
    """The clients so far, so that one member does not become two by being spelled another way."""

    def __init__(self) -> None:
        self._known: dict[str, set[Client]] = {}  # a run of release 0.2 may have several of one reading

    def add(self, clients: Iterable[Client]) -> None:
        for client in clients:
            self._known.setdefault(as_read(client), set()).add(client)

    def check(self, clients: Iterable[Client], place: str) -> None:
        """Refuse a client that reads like a known one, or like another of `clients`."""
        new: dict[str, set[Client]] = {}
        for client in clients:
            reading = as_read(client)
            spelled = self._known.get(reading) or new.setdefault(reading, {client})
            if client not in spelled:
                raise FedworthError(
                    f"{place}, is {client!r} the same as {in_order(spelled)[0]!r}? Spell one client one "
                    "way, and give different clients names that differ by more than case, spacing or type."
                )


def in_order(clients: Iterable[Client]) -> tuple[Client, ...]:
    """The one order used everywhere, so that no figure depends on who was listed first.

    Numbers count as numbers: `site-2` comes before `site-10`.
    """

    def key(client: Client) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(client)), repr(client)

    return tuple(sorted(set(clients), key=key))
