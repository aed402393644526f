"""Gaussian-process regression over coalitions, read off as Shapley values.

A client's Shapley value is an equal share of the gain, plus one term for each size s of coalition:
n / (s·(n − s)) times the mean, over coalitions of that size, of U(S)·(1[i in S] − s/n). Those terms
are linear in U, so a Gaussian prior on U gives their posterior in closed form.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, lapack
from scipy.special import gammaln

from fedworth.estimators.game import Coalitions, Floats

Numbers = NDArray[np.float64] | NDArray[np.int64]
_ROWS_AT_ONCE = 64


def covariance(n: int, s: Numbers, t: Numbers, shared: Numbers) -> Floats:
    """The prior for two coalitions of sizes `s` and `t` with `shared` members in common."""
    # A coalition's mean update strays from everyone's by about √((n − s)/s).
    spread_s, spread_t = np.sqrt((n - s) / s), np.sqrt((n - t) / t)
    spread = spread_s * spread_t
    excess = shared - s * t / n
    correlation = excess * (n / (s * t)) / spread
    smooth = np.exp(correlation - np.abs(np.log(spread_s) - np.log(spread_t)) / 10)
    own = 0.05 * ((s == t) & (shared == s))
    # Wide priors on each size's mean and on each client's main effects, so that neither is shrunk.
    prior: Floats = spread * (smooth + own + 100 * (s == t) + 30 * correlation) + 100 * excess / n
    return prior


def size_terms(
    groups: list[Coalitions], utilities: list[Floats], measure_noise: bool = False
) -> tuple[Floats, Floats]:
    """The sum of the terms for the sizes in `groups`, [clients, columns], and its variance, [clients].

    A well-chosen sample cancels what is smooth in a game, but not noise. Its variance needs `measure_noise`.
    """
    coalitions = np.concatenate(groups).astype(float)
    n, sizes = coalitions.shape[1], coalitions.sum(axis=1)
    counts = [len(group) for group in groups]
    distinct = sizes[np.cumsum(counts) - 1]
    residuals = np.concatenate([scores - scores.mean(axis=0) for scores in utilities])
    centred = coalitions - sizes[:, None] / n

    pull = _pull(n, distinct)
    cross = centred * np.repeat(pull, counts)[:, None]  # between each client's terms and each utility
    root = _inverse_root(coalitions, sizes)
    weights = root.T @ (root @ cross)
    variance = (pull.sum() / n - (weights * cross).sum(axis=0)).clip(0)

    # The prior has no scale of its own. It is set by how well each utility is predicted from the
    # others, counting most those that a client's estimate leans on beyond their exact weight.
    precision = np.einsum("ij,ij->j", root, root)
    errors = root.T @ (root @ residuals[:, 0])
    surprises = errors**2 / precision
    exact = centred * (n / (sizes * (n - sizes)) * np.exp(-_log_choose(n, sizes)))[:, None]
    reliance = (weights - exact) ** 2 / precision[:, None] + 1e-300
    from_noise = np.zeros(n)
    if measure_noise:
        # What noise of variance 1 adds to each client's terms, and to each surprise.
        if_none_drawn = np.exp(-_log_choose(n, distinct)) / (distinct * (n - distinct))
        in_terms = (weights * (weights - 2 * exact)).sum(axis=0) + if_none_drawn.sum()
        inverse = root.T @ root
        in_surprises = np.einsum("ij,ij->j", inverse, inverse) / precision
        noise = _noise(residuals[:, 0], errors, precision, in_surprises, len(groups))
        surprises, from_noise = surprises - noise * in_surprises, noise * in_terms.clip(0)
    from_prior = variance * (surprises @ reliance).clip(0) / reliance.sum(axis=0)
    return weights.T @ residuals, from_prior + from_noise


def _noise(residuals: Floats, errors: Floats, precision: Floats, in_surprises: Floats, means: int) -> float:
    """b, if the utilities vary as a times the prior, plus independent noise of variance b.

    Two sums of squares are set equal to what they are expected to be (MINQUE: Rao 1971).
    """
    expected = np.array(
        [[len(residuals) - means, precision.sum()], [precision.sum(), in_surprises @ precision]]
    )
    _, noise = np.linalg.lstsq(expected, [residuals @ errors, errors @ errors], rcond=1e-9)[0]
    return max(0.0, float(noise))


def _inverse_root(coalitions: Floats, sizes: Floats) -> Floats:
    """R, such that RᵀR is the inverse of the coalitions' covariance."""
    matrix = coalitions @ coalitions.T
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows, left = slice(start, start + _ROWS_AT_ONCE), slice(start + _ROWS_AT_ONCE)
        matrix[rows, left] = covariance(
            coalitions.shape[1], sizes[rows, None], sizes[left], matrix[rows, left]
        )
    upper = cholesky(matrix.T, overwrite_a=True, check_finite=False)
    root: Floats = lapack.dtrtri(upper, overwrite_c=True)[0].T
    return root


def _pull(n: int, sizes: Floats) -> Floats:
    """c for each size t: a client's terms vary with U(T) as c·(1[i in T] − t/n)."""
    s, pull = sizes[:, None], []
    for t in sizes:
        # The overlap with a random coalition of size s is hypergeometric, and never this far from its mean.
        reach = np.ceil(8 * np.sqrt(t * (n - t) / n) / 2) + 4
        shared = np.round(s * t / n) + np.arange(-reach, reach + 1)
        possible = shared.clip(np.maximum(0, s + t - n), np.minimum(s, t))
        ways = _log_choose(t, possible) + _log_choose(n - t, s - possible) - _log_choose(n, s)
        chances = np.exp(ways) * (shared == possible)
        terms = (
            chances * covariance(n, s, np.asarray(t), possible) * (possible - s * t / n) * n / (s * (n - s))
        )
        pull.append(terms.sum() * n / (t * (n - t)))
    return np.array(pull)


def _log_choose(total: float, chosen: Floats) -> Floats:
    logarithm: Floats = gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)
    return logarithm
