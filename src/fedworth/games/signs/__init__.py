"""Warning signs in a run's updates. docs/paying.md says how often each fires on honest runs."""

from collections.abc import Iterator

from fedworth.games.history import sent_rows
from fedworth.games.recorded import RecordedGame
from fedworth.games.signs.copies import copies
from fedworth.games.signs.echoes import echoes
from fedworth.games.signs.weights import odd_weights
from fedworth.results import Sign

__all__ = ["warning_signs"]


def warning_signs(game: RecordedGame) -> tuple[Sign, ...]:
    signs = [*_idle(game), *echoes(game), *copies(game), *odd_weights(game.turns, game.clients)]
    places = {client: place for place, client in enumerate(game.clients)}
    return tuple(sorted(signs, key=lambda sign: (not sign.no_training, places[sign.client])))


def _idle(game: RecordedGame) -> Iterator[Sign]:
    unchanged = (game.coordinates.norm(dim=1) == 0).tolist()
    for client, rows in sent_rows(game.turns).items():
        count, untrained = sum(unchanged[row] for row in rows.values()), bool(game.evidence.untrained[client])
        if untrained and count < len(rows):
            evidence = "sent only what looks like noise: no update resembles training by anyone else."
        elif count:
            evidence = f"sent the global model back unchanged in {count} of its {len(rows)} rounds."
        else:
            continue
        yield Sign(
            client=game.clients[client],
            kind="no-update",
            evidence=evidence,
            no_training=untrained or count == len(rows),
        )
