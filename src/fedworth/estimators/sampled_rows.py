"""Every coalition, each scored on a sample of the test rows.

A coalition of middling size is one of hundreds that enter a value together, so their errors cancel and a few
dozen rows will do. Saved results depend on how `rows_by_size` and the windows are drawn.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedworth import progress
from fedworth.errors import FedworthError
from fedworth.estimators.base import Z_95, Random, pot_noise
from fedworth.estimators.exact import Exact
from fedworth.estimators.game import Coalitions, Floats, Game, GameSpec, Integers, Windows
from fedworth.estimators.utility_cache import coalition_keys
from fedworth.policy.terms import DEFAULT_PRECISION

_STEP = 40  # rows, so that a window holds as many of each fold
_GROWTH = 1.25
_PILOT_COALITIONS, _PILOT_ROWS = 12, 2 * _STEP  # for each size
_UNSEEN_JUMPS = 2
_AIM = 0.7  # of the precision, since the pilot's spreads are rough


class SampledRows(Exact):
    """`exact`'s sums. `on_sampled_rows` gives it its game."""

    name = "sampled-rows"
    most_clients = 14


def pilot_spreads(game: Game, seed: int) -> tuple[float, ...]:
    """For each size from 2 to n − 1, the standard deviation of a utility that is estimated from one row.

    Some coalitions are scored on two windows. Their difference, without each fold, shows its variance.
    """
    rows, n = game.sample_rows(), len(game.clients)
    if not rows:
        raise FedworthError(
            "The estimator sampled-rows needs the game replay or `or`, a model whose test rows can be run in "
            "any company, a built-in metric, and clients that all have some weight. Use the estimator auto."
        )
    if n < 3 or rows <= 2 * _PILOT_ROWS:
        return ()  # there is nothing to save
    random, sizes = Random(np.random.MT19937(seed)), np.arange(2, n).repeat(_PILOT_COALITIONS)
    coalitions = random.rand(len(sizes), n).argsort(axis=1) < sizes[:, None]
    games = [game.sampled(partial(_windows, f"{seed} {turn}", [_PILOT_ROWS] * (n + 1))) for turn in "ab"]
    with progress.task("Finding how many rows each coalition needs", len(games)) as advance:
        twice = []
        for sampled in games:
            twice.append(sampled.scores(coalitions)[:, 1 : 1 + game.folds])
            advance(1)
    variances = (game.folds - 1) * (twice[0] - twice[1]).var(axis=1) / (2 / _PILOT_ROWS - 2 / rows)
    by_size = np.ma.masked_invalid(variances.reshape(n - 2, -1)).mean(axis=1).filled(0)
    # Rows that turn can be too rare for the pilot to meet, and still matter beside a small gain.
    unseen = _UNSEEN_JUMPS * (games[0].jump * rows) ** 2 / (2 * _PILOT_COALITIONS * _PILOT_ROWS)
    return tuple(np.sqrt(by_size + unseen).tolist())


def rows_by_size(
    spreads: Sequence[float], n: int, rows: int, gain: float, precision: float | None
) -> list[int]:
    """For each size from 0 to n. Rows go where they remove the most variance, until little is left."""
    counts = [rows, rows, *[_STEP] * len(spreads), *[rows] * (n - 1 - len(spreads))]

    def grown(size: int) -> int:
        more = _STEP * math.ceil(_GROWTH * counts[size] / _STEP)
        return more if 2 * more < rows else rows

    def worth(size: int) -> float:
        return _weighted(spreads, n, size) / (counts[size] * grown(size) * math.comb(n, size))

    wanted, equal_shares = _AIM * (precision or DEFAULT_PRECISION), np.full(n, gain / n)
    while gain > 0 and pot_noise(equal_shares, np.full(n, row_margin(spreads, counts))) > wanted:
        size = max((size for size in range(2, n) if counts[size] < rows), key=worth)
        counts[size] = grown(size)
    return counts


def row_margin(spreads: Sequence[float], counts: Sequence[int]) -> float:
    """Half the 95% interval that sampling rows gives each value."""
    n, rows = len(counts) - 1, counts[0]
    sizes = range(2, 2 + len(spreads))
    return Z_95 * math.sqrt(sum(_weighted(spreads, n, s) * (1 / counts[s] - 1 / rows) for s in sizes))


def on_sampled_rows(game: Game, seed: int, precision: float | None, spreads: tuple[float, ...]) -> Game:
    """The same game, with each coalition on as many rows as its size needs."""
    n, rows = len(game.clients), game.sample_rows()
    nobody, everyone = game(np.array([[False] * n, [True] * n]))
    counts = rows_by_size(spreads, n, rows, everyone - nobody, precision)
    return _Sampled(game, partial(_windows, str(seed), counts), spreads)


def _weighted(spreads: Sequence[float], n: int, size: int) -> float:
    """The variance that all coalitions of a size add to a value, if each is scored on one row."""
    return spreads[size - 2] ** 2 / (math.comb(n, size) * size * (n - size))


def _windows(salt: str, counts: Sequence[int], coalitions: Coalitions) -> tuple[Integers, Integers]:
    """A coalition's window follows from its members, whichever batch or machine it is scored in."""
    hashes = (hashlib.sha256(f"{salt} ".encode() + key).digest() for key in coalition_keys(coalitions))
    draws = [int.from_bytes(digest[:7], "little") for digest in hashes]
    return np.array(draws, np.int64), np.array(counts)[coalitions.sum(axis=1)]


class _Sampled(Game):
    def __init__(
        self, game: Game, windows: "partial[tuple[Integers, Integers]]", spreads: tuple[float, ...]
    ) -> None:
        self._game, self._windows, self._sampled, self.clients = (
            game,
            windows,
            game.sampled(windows),
            game.clients,
        )
        self.inherit(self._sampled)
        self.provenance = game.provenance.model_copy(update={"row_spreads": spreads})

    def scores(self, coalitions: Coalitions) -> Floats:
        return self._sampled.scores(coalitions)

    def identity(self) -> str | None:
        identity = self._game.identity()
        return identity and f"{identity} on the rows {self._windows.args}"

    def spec(self) -> GameSpec:
        spec = self._game.spec()
        return replace(spec, build=partial(_rebuild, spec, self._windows))


def _rebuild(spec: GameSpec, windows: Windows, folder: Path, device: str) -> Game:
    return spec.build(folder, device).sampled(windows)
