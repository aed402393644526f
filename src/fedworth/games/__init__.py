"""Coalitions in, models out. docs/methods.md defines each game."""

from fedworth.errors import choose
from fedworth.games.blend import Blend
from fedworth.games.multi_round import Gtg, MultiRound
from fedworth.games.one_round import OneRound
from fedworth.games.recorded import RecordedGame
from fedworth.games.replay import Replay
from fedworth.run import Run

GAMES: dict[str, type[RecordedGame]] = {g.name: g for g in (Replay, Blend, OneRound, MultiRound, Gtg)}

__all__ = ["GAMES", "RecordedGame", "Replay", "find_game"]


def find_game(name: str, run: Run) -> type[RecordedGame]:
    """`auto` follows what the run declares: replay where it applies, and otherwise blend."""
    automatic = Blend if run.why_not_replayable and run.solos else Replay
    game = choose("game", name, {"auto": automatic, **GAMES})
    game.check(run)
    return game
