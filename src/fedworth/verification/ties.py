"""How far rounding can move a score.

Another machine's rounding acts like a slight change of the weights. So the game is played again with
every weight shaken one way, and then the opposite way. Only a test row that is close to a tie turns.
"""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor

from fedworth.games import RecordedGame
from fedworth.games.model_game import Scorer
from fedworth.run.states import State, full_precision
from fedworth.updates import History, ModelBatch

SHAKE = 3e-5  # of each weight: a few hundred times float32's rounding, so that no such row is missed
_STACKED_NUMBERS = 2**24


@full_precision()
def shaken_games(game: RecordedGame) -> list[RecordedGame]:
    baseline = game.provenance.baseline
    assert baseline is not None
    scorers = (cast(Scorer, _Shaken(game.scorer, game.history, sign)) for sign in (1, -1))
    return [type(game)(game.history, scorer, baseline) for scorer in scorers]


class _Shaken:
    """A scorer that shakes each model first."""

    def __init__(self, scorer: Scorer, history: History, sign: int) -> None:
        self._scorer, self._history, self._initial = scorer, history, history.run.initial()
        size = sign * max(SHAKE, torch.finfo(history.roles.dtype).eps)
        self._factors = {
            key: 1 + size * torch.randn(self._initial[key].shape, generator=_generator(key))
            for key in history.roles.parameters
        }

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scorer, name)

    @cached_property
    def ends(self) -> Tensor:
        return self.scores(self._history.ends())

    def scores(self, models: ModelBatch) -> Tensor:
        size = max(1, min(64, _STACKED_NUMBERS // max(1, models.matrix.parameters)))
        stacks = (self._shaken(models[at : at + size].stacked()) for at in range(0, len(models), size))
        batches = (ModelBatch.of(self._initial, stack, self._history.roles) for stack in stacks)
        return torch.cat([self._scorer.scores(batch) for batch in batches])

    def ensemble(self, models: Sequence[Callable[[], State]]) -> Callable[[Tensor], Tensor] | None:
        return self._scorer.ensemble([partial(self._shaken_model, model) for model in models])

    def _shaken_model(self, model: Callable[[], State]) -> State:
        return self._shaken(model())

    def _shaken(self, state: State) -> State:
        return state | {key: state[key] * factor.to(state[key]) for key, factor in self._factors.items()}


def _generator(key: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))
