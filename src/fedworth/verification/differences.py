"""Naming what differs."""

from fedworth.errors import FedworthError

_MOST_NAMED = 5


def fail(problem: str, differences: list[str]) -> None:
    if differences:
        more = f"; and {len(differences) - _MOST_NAMED:,} more" * (len(differences) > _MOST_NAMED)
        raise FedworthError(f"{problem}: {'; '.join(differences[:_MOST_NAMED])}{more}.")
