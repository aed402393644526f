"""Short labels for long names, which must still tell them apart."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest


def short_labels(names: Sequence[str], most: int, gap: str, same: Callable[[str], str] = str) -> list[str]:
    """About `most` letters of each name: both its ends or, if others share those, the part that differs.

    Labels that are alike under `same` count as equal.
    """
    half = most // 2
    labels = [name if len(name) <= most else name[: half - 1] + gap + name[-half:] for name in names]
    groups: dict[str, list[int]] = {}
    for place, label in enumerate(labels):
        groups.setdefault(same(label), []).append(place)
    for places in (places for places in groups.values() if len(places) > 1):
        letters = enumerate(zip_longest(*(same(names[place]) for place in places)))
        start = max(0, next((at for at, column in letters if len(set(column)) > 1), 0) - 2)
        for place in (place for place in places if len(names[place]) > most):
            name, head = names[place], min(start, half // 2)
            labels[place] = name[:head] + gap + name[start : start + most - head].rstrip()
    return labels


def told_apart(labels: Sequence[str], names: Sequence[object], joiner: str) -> list[str]:
    """Labels that still read alike get a few letters of their whole name's hash."""
    counts = Counter(label.casefold() for label in labels)
    return [
        label
        + (joiner + hashlib.sha256(ascii(name).encode()).hexdigest()[:6]) * (counts[label.casefold()] > 1)
        for label, name in zip(labels, names, strict=True)
    ]
