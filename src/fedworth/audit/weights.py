"""Weights that jump or are far out of line. A client reports its own, and nothing checks it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from statistics import median

from fedworth.results import Sign
from fedworth.updates import History

_JUMP = 3  # times the client's last weight
_OUT_OF_LINE = 10  # times the median of the others


def odd_weights(history: History) -> Iterator[Sign]:
    clients = history.clients
    rounds: dict[int, dict[int, float]] = {
        t.number: dict(zip(t.clients.tolist(), t.weights.tolist(), strict=True)) for t in history.rounds
    }
    weights: dict[int, dict[int, float]] = defaultdict(dict)
    for number, present in rounds.items():
        for client, weight in present.items():
            weights[client][number] = weight
    # Some servers record each round's weights as parts of 1, which move with the turnout.
    are_parts = all(abs(sum(present.values()) - 1) < 1e-4 for present in rounds.values() if present)

    @cache
    def common_change(before: int, after: int) -> float:
        return median(rounds[after][c] / rounds[before][c] for c in rounds[before].keys() & rounds[after])

    for client, own in weights.items():
        for before, after in pairwise(own):
            change = own[after] / own[before] / (common_change(before, after) if are_parts else 1)
            if not 1 / _JUMP < change < _JUMP:
                evidence = (
                    f"had the weight {own[before]:,.10g} in round {before}, and {own[after]:,.10g} in "
                    f"round {after}."
                )
                yield Sign(client=clients[client], kind="weight-jump", evidence=evidence)
                break

    usual = sorted((median(own.values()), client) for client, own in weights.items())
    for place in range(len(usual) - 1, max(0, len(usual) // 2 - 1), -1):
        weight, client = usual[place]
        if weight <= _OUT_OF_LINE * median(other for other, c in usual if c != client):
            break
        evidence = f"had the weight {weight:,.10g}, over {_OUT_OF_LINE} times the median of the others."
        yield Sign(client=clients[client], kind="weight-outlier", evidence=evidence)
