"""Lists of names that fix an order: a model's input columns, and its classes."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from fedworth.errors import FedworthError
from fedworth.text import as_text, checked_text

Names = tuple[str, ...]


def checked_names(term: str, given: object) -> Names | None:
    """Distinct names in order, from a list or from one text with commas between them."""
    if given is None:
        return None
    if isinstance(given, str):
        given = next(csv.reader([" ".join(given.splitlines())], skipinitialspace=True))
    if not isinstance(given, Iterable) or isinstance(given, set | frozenset | Mapping | bytes):
        raise FedworthError(f"`{term}` must be a list of names in order, not this {type(given).__name__}.")
    names = tuple(checked_text(f"A name in `{term}`", as_text(name)) for name in given)
    if not names or "" in names:
        raise FedworthError(f"`{term}` must list names, and none may be empty.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FedworthError(f"`{term}` lists {name!r} {count} times. Name each once.")
    return names


def agreed_names(term: str, run: object = None, policy: object = None, option: object = None) -> Names | None:
    """The one order that an option gives, or the run or policy as their attribute `term`. None may differ."""
    sources = {
        "the run": getattr(run, term, None),
        "the policy": getattr(policy, term, None),
        "the option": option,
    }
    given = [(source, names) for source, value in sources.items() if (names := checked_names(term, value))]
    for source, names in given[1:]:
        if list(map(_loosely, names)) != list(map(_loosely, given[0][1])):
            raise FedworthError(
                f"The {term} are {listed(given[0][1])} in {given[0][0]}, but {listed(names)} in {source}. "
                "Give them once, or in one order."
            )
    return given[0][1] if given else None


def find_names(wanted: Iterable[str], names: Collection[str]) -> dict[str, str | None]:
    """Each as `names` spells it: exactly, or failing that the only one alike but for case and spacing."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(_loosely(name), []).append(name)
    exact = set(names)
    found = {name: [name] if name in exact else alike.get(_loosely(name), []) for name in wanted}
    return {name: spellings[0] if len(spellings) == 1 else None for name, spellings in found.items()}


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _loosely(name: str) -> str:
    """Signs and units stay: `A+` is not `A-`, nor `weight (kg)` the same as `weight (lb)`."""
    return "".join(name.casefold().replace("_", " ").split())
