"""Replay: predict what each member would have sent from where the coalition really stands."""

from fedworth.games.replay.game import Replay

__all__ = ["Replay"]
