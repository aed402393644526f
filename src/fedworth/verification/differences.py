"""Naming what differs."""

from collections.abc import Mapping

from fedworth.errors import FedworthError

_MOST_NAMED = 5


def unequal(facts: Mapping[str, tuple[object, object]], source: str) -> list[str]:
    """Each fact is given as saved, and as found again."""
    return [
        f"{name}: the result has {saved}, {source} {due}"
        for name, (saved, due) in facts.items()
        if saved != due
    ]


def fail(problem: str, differences: list[str]) -> None:
    if differences:
        more = f"; and {len(differences) - _MOST_NAMED:,} more" * (len(differences) > _MOST_NAMED)
        raise FedworthError(f"{problem}: {'; '.join(differences[:_MOST_NAMED])}{more}.")
