"""The Shapley value from its definition."""

from math import comb

import numpy as np

from fedworth.errors import FedworthError
from fedworth.estimators.game import Floats
from fedworth.estimators.ledger import Ledger

MAX_CLIENTS = 20


def check_exact(n: int, budget: int | None) -> None:
    if n > MAX_CLIENTS:
        raise FedworthError(
            f"Too many clients for exact values: {n} clients form 2^{n} coalitions, "
            f"and the limit is {MAX_CLIENTS} clients."
        )
    if budget is not None and budget < 2**n:
        raise FedworthError(
            f"Exact values for {n} clients need a budget of {2**n} coalitions, and it is {budget}."
        )


def exact(ledger: Ledger) -> Floats:
    """φ_i = Σ over S without i of (U(S + i) − U(S)) / (n · C(n − 1, |S|))  (Shapley 1953)."""
    n = ledger.n
    coalitions = np.stack([np.arange(2**n) >> i & 1 == 1 for i in range(n)], axis=1)
    utilities, sizes = ledger(coalitions), coalitions.sum(axis=1)
    weights = np.array([1 / (n * comb(n - 1, size)) for size in range(n)])

    def value(i: int) -> Floats:
        member = coalitions[:, i]
        return np.asarray(
            np.einsum("s,sf->f", weights[sizes[~member]], utilities[member] - utilities[~member])
        )

    return np.array([value(i) for i in range(n)])
