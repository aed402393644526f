"""Warning signs in a run's updates. docs/paying.md says how often each fires on honest runs."""

from fedworth.games.recorded import RecordedGame
from fedworth.games.signs.copies import copies
from fedworth.games.signs.idle import idlers
from fedworth.games.signs.weights import odd_weights
from fedworth.results import Sign

__all__ = ["warning_signs"]


def warning_signs(game: RecordedGame) -> tuple[Sign, ...]:
    signs = [*idlers(game), *copies(game), *odd_weights(game.turns, game.clients)]
    places = {client: place for place, client in enumerate(game.clients)}
    return tuple(sorted(signs, key=lambda sign: (not sign.no_training, places[sign.client])))
