"""What would coalition S have scored? docs/methods.md defines each game."""

from fedworth.games.multi_round import Gtg, MultiRound
from fedworth.games.one_round import OneRound
from fedworth.games.recorded import RecordedGame
from fedworth.games.replay import FirstReplay, Replay

GAMES: dict[str, type[RecordedGame]] = {game.name: game for game in (Replay, OneRound, MultiRound, Gtg)}
# Every definition that a saved result can name.
REVISIONS = {(game.name, game.revision): game for game in GAMES.values()} | {("replay", 1): FirstReplay}

__all__ = ["GAMES", "REVISIONS", "RecordedGame", "Replay"]
