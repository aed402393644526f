"""Counting ordered pairs with a Fenwick tree, in n log n steps."""

import numpy as np
from numpy.typing import NDArray

from fedworth.kernels.simd import compiled

Ints = NDArray[np.int64]


@compiled
def earlier_and_lower(groups: Ints, ranks: Ints, counts: NDArray[np.bool_]) -> Ints:
    """For each row: 2 for every row that `counts`, is in an earlier group and ranks lower, and 1 for a tie.

    Rows come group by group, and ranks start at 1.
    """
    tree, found, first = np.zeros(ranks.max() + 1, np.int64), np.zeros(len(ranks), np.int64), 0
    for row in range(len(ranks)):
        while groups[first] != groups[row]:
            node = ranks[first]
            while counts[first] and node < len(tree):
                tree[node] += 1
                node += node & -node
            first += 1
        for top in (ranks[row] - 1, ranks[row]):
            node = top
            while node:
                found[row] += tree[node]
                node -= node & -node
    return found
