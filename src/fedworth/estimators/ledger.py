"""The record of every coalition scored."""

import numpy as np

from fedworth import progress
from fedworth.errors import FedworthError
from fedworth.estimators.game import Coalitions, Floats, Game


class Ledger:
    """Stands between an estimator and a game, so that no coalition is scored twice."""

    def __init__(self, game: Game) -> None:
        self.n = len(game.clients)
        self._game = game
        self._rows: dict[bytes, int] = {}
        # On their own, the two ends go through no approximation that a batch might get.
        ends = np.array([[False] * self.n, [True] * self.n])
        self._table = self._score(ends)
        self._rows = {key: row for row, key in enumerate(_keys(ends))}
        self.nobody, self.everyone = self._table

    @property
    def evaluations(self) -> int:
        return len(self._rows)

    def __call__(self, coalitions: Coalitions) -> Floats:
        keys = _keys(coalitions)
        new = {key: row for row, key in enumerate(keys) if key not in self._rows}
        if new:
            self._table = np.concatenate([self._table, self._score(coalitions[list(new.values())])])
            self._rows.update(zip(new, range(len(self._rows), len(self._table)), strict=True))
        return self._table[[self._rows[key] for key in keys]]

    def _score(self, coalitions: Coalitions) -> Floats:
        parts = []
        with progress.task(f"Scoring {len(coalitions):,} coalitions", len(coalitions)) as advance:
            for batch in np.array_split(coalitions, -(-len(coalitions) // self._game.batch)):
                parts.append(self._game.scores(batch))
                self._check_finite(batch, parts[-1])
                advance(len(batch))
        return np.concatenate(parts)

    def _check_finite(self, coalitions: Coalitions, scores: Floats) -> None:
        broken = np.flatnonzero(~np.isfinite(scores).all(axis=1))
        if len(broken):
            members = [self._game.clients[i] for i in np.flatnonzero(coalitions[broken[0]])]
            raise FedworthError(f"The coalition {members} has no finite utility: {self._game.NOT_FINITE}.")


def _keys(coalitions: Coalitions) -> list[bytes]:
    packed = np.ascontiguousarray(np.packbits(coalitions, axis=1))
    keys: list[bytes] = packed.view(f"V{packed.shape[1]}").ravel().tolist()
    return keys
