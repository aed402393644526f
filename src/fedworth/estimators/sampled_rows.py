"""Every coalition, each scored on a sample of the test rows.

A coalition of middling size is one of hundreds that enter a value together, so their errors cancel and a few
dozen rows will do. Saved results depend on `allocated` and `_Windows`, which must not change.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedworth import progress
from fedworth.estimators.base import Z_95, Random, pot_noise
from fedworth.estimators.exact import Exact
from fedworth.estimators.game import Coalitions, Floats, Game, GameSpec, Integers
from fedworth.estimators.utility_cache import coalition_keys
from fedworth.policy.terms import DEFAULT_PRECISION
from fedworth.results.parts import RowSample

_STEP = 40  # rows, so that a window holds as many of each fold
_GROWTH = 1.25
_PILOT_COALITIONS, _PILOT_ROWS = 12, 2 * _STEP  # for each size
_UNSEEN_JUMPS = 2
_AIM = 0.6  # of the precision, since the pilot's spreads are rough


class SampledRows(Exact):
    """`exact`'s sums, over the game that `piloted` gives."""

    name = "sampled-rows"
    most_clients = 14


def piloted(game: Game, seed: int, precision: float | None) -> Game:
    """The same game, on as few rows as the precision allows. Where rows cannot be sampled, that is all."""
    if not _can_sample(game):
        return game
    spreads, n = _pilot_spreads(game, seed), len(game.clients)
    nobody, everyone = game(np.array([[False] * n, [True] * n]))
    return OnSampledRows(game, seed, allocated(spreads, game.sample_rows(), everyone - nobody, precision))


def pilot_finds(sample: RowSample, game: Game, seed: int) -> bool:
    """Whether it gives the sample's spreads but for rounding, which can turn a row or two."""
    if not _can_sample(game):
        return False
    found = np.square(_pilot_spreads(game, seed))
    return np.allclose(np.square(sample.spreads), found, rtol=0.01, atol=_unseen_variance(game))


def allocated(spreads: Sequence[float], rows: int, gain: float, precision: float | None) -> RowSample:
    """Rows go to the size where they remove the most variance, until little enough is left."""
    n = len(spreads) - 1
    sampled = range(2, n)
    counts = [_STEP if size in sampled else rows for size in range(n + 1)]

    def grown(size: int) -> int:
        more = _STEP * math.ceil(_GROWTH * counts[size] / _STEP)
        return more if 2 * more < rows else rows

    def variance_removed_per_row(size: int) -> float:
        return _weight(n, size) * spreads[size] ** 2 / (counts[size] * grown(size) * math.comb(n, size))

    while True:
        sample = RowSample(rows=tuple(counts), spreads=tuple(spreads))
        noise = pot_noise(np.full(n, gain / n), np.full(n, row_margin(sample)))
        if gain <= 0 or noise <= _AIM * (precision or DEFAULT_PRECISION):
            return sample
        size = max((size for size in sampled if counts[size] < rows), key=variance_removed_per_row)
        counts[size] = grown(size)


def row_margin(sample: RowSample) -> float:
    """Half the 95% interval that it gives each value."""
    n = len(sample.rows) - 1
    return Z_95 * math.sqrt(sum(_weight(n, size) * sample.variance(size) for size in range(1, n)))


class OnSampledRows(Game):
    def __init__(self, game: Game, seed: int, sample: RowSample) -> None:
        self._windows = _Windows(str(seed), sample.rows)
        self._game, self.clients = game.sampled(self._windows), game.clients
        self.inherit(self._game)
        self.provenance = game.provenance.model_copy(update={"row_sample": sample})

    def scores(self, coalitions: Coalitions) -> Floats:
        return self._game.scores(coalitions)

    def identity(self) -> str | None:
        identity = self._game.identity()
        return identity and f"{identity} {self._windows}"

    def spec(self) -> GameSpec:
        spec = self._game.spec()
        return replace(spec, build=partial(_rebuild, spec, self._windows))


@dataclass(frozen=True)
class _Windows:
    """A coalition's window follows from its members, whichever batch or machine it is scored in."""

    salt: str
    rows: tuple[int, ...]  # for each size

    def __call__(self, coalitions: Coalitions) -> tuple[Integers, Integers]:
        hashes = (hashlib.sha256(f"{self.salt} ".encode() + key) for key in coalition_keys(coalitions))
        draws = [int.from_bytes(each.digest()[:7], "little") for each in hashes]
        return np.array(draws, np.int64), np.array(self.rows)[coalitions.sum(axis=1)]


def _rebuild(spec: GameSpec, windows: _Windows, folder: Path, device: str) -> Game:
    return spec.build(folder, device).sampled(windows)


def _weight(n: int, size: int) -> float:
    """The sum of the squared weights with which the coalitions of a size enter a value."""
    return 1 / (math.comb(n, size) * size * (n - size))


def _can_sample(game: Game) -> bool:
    return len(game.clients) > 2 and game.sample_rows() > 2 * _PILOT_ROWS


def _pilot_spreads(game: Game, seed: int) -> list[float]:
    """Some coalitions are scored on two windows. The difference, without each fold, shows its variance."""
    rows, n = game.sample_rows(), len(game.clients)
    sizes, twice = np.arange(2, n).repeat(_PILOT_COALITIONS), []
    coalitions = Random(np.random.MT19937(seed)).rand(len(sizes), n).argsort(axis=1) < sizes[:, None]
    with progress.task("Finding how many rows each coalition needs", 2) as advance:
        for turn in ("first", "second"):
            sampled = game.sampled(_Windows(f"{seed} {turn}", (_PILOT_ROWS,) * (n + 1)))
            twice.append(sampled.scores(coalitions)[:, 1 : 1 + game.folds])
            advance(1)
    variances = (game.folds - 1) * (twice[0] - twice[1]).var(axis=1) / (2 / _PILOT_ROWS - 2 / rows)
    by_size = np.ma.masked_invalid(variances.reshape(n - 2, -1)).mean(axis=1).filled(0)
    return [0.0, 0.0, *np.sqrt(by_size + _unseen_variance(game)).tolist(), 0.0]


def _unseen_variance(game: Game) -> float:
    """Rows that turn can be too rare for the pilot to meet, and still matter beside a small gain."""
    return _UNSEEN_JUMPS * (game.jump() * game.sample_rows()) ** 2 / (2 * _PILOT_COALITIONS * _PILOT_ROWS)
