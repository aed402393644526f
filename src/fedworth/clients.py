"""How clients are named and ordered."""

import re
from collections.abc import Iterable
from numbers import Integral

from fedworth.errors import FedworthError

Client = str | int


def as_client(name: object) -> Client:
    if isinstance(name, Integral):
        return int(name)
    if not isinstance(name, str) or not name.strip():
        raise FedworthError(f"A client is named by text or a whole number, not {name!r}.")
    return name


def in_order(clients: Iterable[Client]) -> tuple[Client, ...]:
    """The one order used everywhere, so that no figure depends on who was listed first.

    Numbers count as numbers: `site-2` comes before `site-10`.
    """

    def key(client: Client) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(24), str(client)), repr(client)

    return tuple(sorted(set(clients), key=key))
