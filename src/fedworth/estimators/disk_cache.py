"""Utilities kept on disk while a long valuation runs, so that it can resume."""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from fedworth.estimators.game import Floats, Game

PATIENCE = 5.0  # seconds of work that are not worth saving
_FORGOTTEN_AFTER = 30 * 24 * 3600


class DiskCache:
    """A private SQLite file named by a hash of the game, deleted when the valuation ends.

    `ends` are the scores of nobody and everyone. They tell apart what the game cannot hash, such
    as two functions given as the metric.
    """

    def __init__(self, game: Game, ends: Floats) -> None:
        self._game, self._ends = game, ends
        self._folder = user_cache_path("fedworth") / "utilities"
        self._unsaved: dict[bytes, Floats] = {}
        self._saved_at = time.monotonic()
        self._in_use = self._broken = False

    @cached_property
    def _path(self) -> Path | None:
        identity = self._game.identity()
        name = hashlib.sha256(
            f"{version('fedworth')} {identity} ".encode() + self._ends.tobytes()
        ).hexdigest()
        return self._folder / f"{name}.sqlite" if identity else None

    def restore(self) -> dict[bytes, Floats]:
        restored = {}
        with self._tolerating_failure():
            # Hashing takes time, and usually there is nothing to look for.
            if any(self._folder.glob("*.sqlite")) and self._path and self._path.exists():
                self._in_use = True
                with closing(sqlite3.connect(self._path)) as database:
                    rows = database.execute("SELECT coalition, scores FROM utilities").fetchall()
                restored = {coalition: np.frombuffer(scores) for coalition, scores in rows}
        return restored

    def add(self, scores: dict[bytes, Floats]) -> None:
        self._unsaved |= scores
        if time.monotonic() - self._saved_at >= PATIENCE:
            self.save()

    def save(self) -> None:
        with self._tolerating_failure():
            if self._unsaved and self._path:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._in_use = True
                with closing(sqlite3.connect(self._path)) as database, database:
                    database.execute(
                        "CREATE TABLE IF NOT EXISTS utilities (coalition BLOB PRIMARY KEY, scores BLOB)"
                    )
                    rows = ((coalition, row.tobytes()) for coalition, row in self._unsaved.items())
                    database.executemany("INSERT OR IGNORE INTO utilities VALUES (?, ?)", rows)
        self._unsaved, self._saved_at = {}, time.monotonic()

    def discard(self) -> None:
        with self._tolerating_failure():
            for path in self._folder.glob("*.sqlite") if self._in_use else ():
                if path == self._path or time.time() - path.stat().st_mtime > _FORGOTTEN_AFTER:
                    path.unlink()

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """A cache that cannot be used costs only the chance to resume."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            if not self._broken:
                logging.getLogger("fedworth").warning(
                    "This valuation cannot resume if interrupted: %s", error
                )
            self._broken = True
