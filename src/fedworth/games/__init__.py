"""Coalitions in, models out. docs/methods.md defines each game."""

from fedworth.games.multi_round import Gtg, MultiRound
from fedworth.games.one_round import OneRound
from fedworth.games.recorded import RecordedGame
from fedworth.games.replay import Replay

GAMES: dict[str, type[RecordedGame]] = {game.name: game for game in (Replay, OneRound, MultiRound, Gtg)}

__all__ = ["GAMES", "RecordedGame", "Replay"]
