"""The utility of every coalition scored so far."""

from functools import partial

import numpy as np

from fedworth import progress
from fedworth.errors import FedworthError
from fedworth.estimators.cluster import ScoreBatches
from fedworth.estimators.disk_cache import DiskCache
from fedworth.estimators.game import Coalitions, Floats, Game


class UtilityCache:
    """Stands between an estimator and a game, so that no coalition is scored twice."""

    def __init__(self, game: Game, scorer: ScoreBatches | None = None) -> None:
        self.n, self.bulk, self._game = len(game.clients), game.bulk, game
        self._scorer = scorer or partial(map, game.scores)
        # On their own, the two ends go through no approximation that a batch might get.
        ends = np.array([[False] * self.n, [True] * self.n])
        self.nobody, self.everyone = scores = self._checked(ends, game.scores(ends))
        self._scores = dict(zip(coalition_keys(ends), scores, strict=True))
        self.non_finite: list[bytes] = []  # the coalitions that took the lowest finite score
        self.disk = DiskCache(game, scores)
        self._spare = self.disk.restore()  # scored, but not yet asked for

    @property
    def evaluations(self) -> int:
        return len(self._scores)

    def utilities(self) -> dict[str, float]:
        return {coalition_name(key): row.item(0) for key, row in self._scores.items()}

    def unscored(self, coalitions: Coalitions) -> set[bytes]:
        """A key for each of `coalitions` that would cost an evaluation."""
        return {key for key in coalition_keys(coalitions) if key not in self._scores}

    def __call__(self, coalitions: Coalitions) -> Floats:
        self._score(coalitions, check=not self._game.tolerates_non_finite)
        keys = coalition_keys(coalitions)
        self._scores |= {key: self._spare.pop(key) for key in keys if key in self._spare}
        scores = np.array([self._scores[key] for key in keys])
        broken = np.flatnonzero(~np.isfinite(scores).all(axis=1))
        if len(broken) and self._game.tolerates_non_finite:
            finite = (row for row in self._scores.values() if np.isfinite(row).all())
            scores[broken] = lowest = min(finite, key=lambda row: row[0])
            self.non_finite += dict.fromkeys(keys[row] for row in broken)
            self._scores |= {keys[row]: lowest for row in broken}
        return self._checked(coalitions, scores)

    def expect(self, coalitions: Coalitions) -> None:
        """Score these now, together. Only those that are then asked for enter the result, or can fail it."""
        self._score(coalitions, check=False)

    def _score(self, coalitions: Coalitions, check: bool) -> None:
        rows = {key: row for row, key in enumerate(coalition_keys(coalitions))}
        new = [row for key, row in rows.items() if key not in self._scores and key not in self._spare]
        with progress.task(f"Scoring {len(new):,} coalitions", len(new)) as advance:
            batches = [
                coalitions[new[at : at + self._game.batch]] for at in range(0, len(new), self._game.batch)
            ]
            for batch, found in zip(batches, self._scorer(batches), strict=True):
                rows_found = self._checked(batch, found) if check else np.ascontiguousarray(found, float)
                scores = dict(zip(coalition_keys(batch), rows_found, strict=True))
                self._spare |= scores
                self.disk.add(scores)
                advance(len(batch))

    def _checked(self, coalitions: Coalitions, scores: Floats) -> Floats:
        scores = np.ascontiguousarray(scores, float)
        for broken in np.flatnonzero(~np.isfinite(scores).all(axis=1)):
            members = [self._game.clients[i] for i in np.flatnonzero(coalitions[broken])]
            raise FedworthError(f"The coalition {members} has no finite utility: {self._game.NOT_FINITE}.")
        return scores


def coalition_keys(coalitions: Coalitions) -> list[bytes]:
    packed = np.ascontiguousarray(np.packbits(coalitions, axis=1, bitorder="little"))
    keys: list[bytes] = packed.view(f"V{packed.shape[1]}").ravel().tolist()
    return keys


def coalition_name(key: bytes) -> str:
    """In hexadecimal: bit i, from the lowest, is client i."""
    return f"{int.from_bytes(key, 'little'):x}"
