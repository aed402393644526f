"""How much of one vector lies along others, and how much chance would give."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedworth.audit.sample import Vectors

_DISTINCT = 0.03  # a direction that makes up less of the others than this is not counted
_MAIN = 4  # one in this many of a layer's directions is a main one
_LONGEST_ROW = 128


class Match(NamedTuple):
    excess: float = 0  # the part of the squared length that matches, from 0 for chance to 1 for all
    deviations: float = 0  # how far above chance that is, in standard deviations
    directions: int = 0  # that it was compared with


def match(vector: Vectors, others: Vectors, free: float = 1) -> Match:
    """Compare `vector`, whole, with any mix of `others`. All lie in the part `free` of the dimensions."""
    return _along([(unit(vector)[None], basis(others, _DISTINCT))], free)


def match_by_layer(vector: Vectors, others: Vectors, layers: Sequence[tuple[int, int]]) -> Match:
    """Compare each row of a layer with the main directions of its rows in `others`, and columns likewise.

    A gradient's rows are mixes of the layer's inputs, so this finds members alike whose labels are not.
    """
    pairs, start = [], 0
    both = unit(np.concatenate([vector[None], others]))
    for height, width in layers:
        stack = both[:, start : start + height * width].reshape(len(both), height, width)
        start += height * width
        for side in (stack, stack.swapaxes(1, 2)):
            rows = side[1:].reshape(-1, side.shape[2])
            if 1 < rows.shape[1] <= _LONGEST_ROW:
                squares, directions = np.linalg.eigh(rows.T @ rows)
                distinct = directions.T[squares > _DISTINCT**2 * squares[-1]]
                pairs.append((side[0] / 2**0.5, distinct[-max(1, len(squares) // _MAIN) :]))
    return _along(pairs)


def beats_chance(matches: Sequence[Match], tries: int) -> bool:
    """Whether the first so many together do. The bar rises with the tries, from 2.5 deviations to 3.4."""
    sums = np.cumsum([found.deviations for found in matches if found.directions])
    return bool((sums / np.sqrt(1 + np.arange(len(sums))) > 2 + min(tries, 8) ** 0.5 / 2).any())


def _along(pairs: Sequence[tuple[Vectors, Vectors]], free: float = 1) -> Match:
    """Each pair is some rows, and the orthonormal directions that they are measured along.

    Chance is the same numbers with random signs. So it is right for noise of any size in each parameter.
    """
    part = chance = spread = 0.0
    for rows, directions in pairs:
        terms = rows[:, None] * directions
        part += float(np.square(terms.sum(2)).sum())
        products = terms @ terms.swapaxes(1, 2)
        chance += float(products.trace(axis1=1, axis2=2).sum())
        spread += float(np.square(products).sum())
    chance, spread = chance / free, spread / free**2
    count = sum(len(directions) for _, directions in pairs)
    if not 1e-100 < chance < 1 - 1e-9:
        return Match(directions=count)
    # For noise this ratio is about chi-squared over its degrees of freedom (Satterthwaite 1946),
    # and so its cube root about normal (Wilson and Hilferty 1931).
    ratio = math.log(max(1 - part, 1e-12)) / math.log1p(-chance)
    variance = 2 / 9 * spread / chance**2
    return Match((part - chance) / (1 - chance), (math.cbrt(ratio) - 1 + variance) / variance**0.5, count)


def rising_fit(values: Vectors, groups: NDArray[np.integer], limit: float) -> Vectors | None:
    """The nearest numbers to `values` that never fall within a run of equal `groups`: isotonic regression.

    None once it shows that their squared distance is `limit` or more, which for most takes a step or two.
    """
    means, counts, distance = values, np.ones(len(values), np.intp), 0.0
    while distance < limit:
        if not (falls := (means[1:] < means[:-1]) & (groups[1:] == groups[:-1])).any():
            return np.repeat(means, counts)
        pools = np.append(0, np.cumsum(~falls))
        sizes = np.bincount(pools, counts)
        pooled = np.bincount(pools, counts * means) / sizes
        distance += float(counts @ np.square(means - pooled[pools]))
        means, counts, groups = pooled, sizes.astype(np.intp), groups[np.append(True, ~falls)]
    return None


def lengths(vectors: Vectors) -> Vectors:
    """Several times quicker than `np.linalg.norm`."""
    found: Vectors = np.sqrt(np.einsum("...i,...i", vectors, vectors))
    return found


def unit(vectors: Vectors) -> Vectors:
    scaled: Vectors = vectors / lengths(vectors).clip(1e-300)[..., None]
    return scaled


def basis(vectors: Vectors, least: float = 1e-7) -> Vectors:
    """Orthonormal rows that span `vectors`. These count alike, so a huge one drowns no other."""
    vectors = unit(vectors)
    squares, mixes = np.linalg.eigh(vectors @ vectors.T)
    kept = squares > least**2
    found: Vectors = (mixes[:, kept] / np.sqrt(squares[kept])).T @ vectors
    return found


def without(vectors: Vectors, directions: Vectors) -> Vectors:
    # Twice, since a basis of nearly equal vectors is not quite orthonormal.
    for _ in range(2):
        vectors = vectors - vectors @ directions.T @ directions
    return vectors


def explained(vector: Vectors, by: Vectors) -> float:
    """The part of its squared length that a mix of `by` makes up."""
    return float(np.square(basis(by) @ unit(vector)).sum())
