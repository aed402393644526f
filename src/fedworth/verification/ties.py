"""How far rounding can move a score.

Another machine's rounding acts like a slight change of the weights. So the game is played again with
every weight shaken one way, and then the opposite way. Only a test row that is close to a tie turns.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor

from fedworth.games import RecordedGame
from fedworth.games.model_game import Sampler, Scorer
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
        return torch.cat([self._scorer.scores(batch) for _, batch in self.batches(models)])

    def sampler(self, references: Iterable[ModelBatch], count: int) -> _ShakenSampler | None:
        shaken = (batch for models in references for _, batch in self.batches(models))
        sampler = self._scorer.sampler(shaken, count)
        return _ShakenSampler(sampler, self) if sampler else None

    def batches(self, models: ModelBatch) -> Iterator[tuple[slice, ModelBatch]]:
        size = max(1, min(64, _STACKED_NUMBERS // max(1, models.matrix.parameters)))
        for part in (slice(at, at + size) for at in range(0, len(models), size)):
            yield (
                part,
                ModelBatch.of(self._initial, self._shaken(models[part].stacked()), self._history.roles),
            )

    def ensemble(self, models: Sequence[Callable[[], State]]) -> Callable[[Tensor], Tensor] | None:
        return self._scorer.ensemble([partial(self._shaken_model, model) for model in models])

    def _shaken_model(self, model: Callable[[], State]) -> State:
        return self._shaken(model())

    def _shaken(self, state: State) -> State:
        return state | {key: state[key] * factor.to(state[key]) for key, factor in self._factors.items()}


class _ShakenSampler:
    def __init__(self, sampler: Sampler, scorer: _Shaken) -> None:
        self._sampler, self._scorer = sampler, scorer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def scores(self, models: ModelBatch, draws: Tensor, lengths: Tensor) -> Tensor:
        batches = self._scorer.batches(models)
        return torch.cat([self._sampler.scores(batch, draws[part], lengths[part]) for part, batch in batches])


def _generator(key: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))
