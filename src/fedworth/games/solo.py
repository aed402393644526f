"""What each client reached by training alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from fedworth.aggregation.mean import dominance, normalised
from fedworth.games.model_game import ModelGame
from fedworth.run.states import State
from fedworth.updates import History, ModelBatch

_STACKED_NUMBERS = 2**25
_MOST_STACKED = 64


class Solos(ABC):
    """`weights` are the clients', summed over the rounds. The `measured` ones have some, and a solo model."""

    untrained: Tensor  # which clients' solo models have learned nothing

    def __init__(self, game: ModelGame, weights: Tensor, measured: Tensor) -> None:
        self._game, self._weights, self.measured = game, weights, measured
        self._places = measured.nonzero().flatten().tolist()

    @cached_property
    def scores(self) -> Tensor:
        """A row for each client. Without a usable solo run, the lowest of the others' and the baseline."""
        known = torch.cat([self._game.nobody[None], self._measured_scores[self.usable]])
        return self._measured_scores.where(self.usable[:, None], known[known[:, 0].argmin()])

    @property
    def usable(self) -> Tensor:
        """Which clients have a solo model with a finite score."""
        return self._measured_scores[:, 0].isfinite()

    @cached_property
    def _measured_scores(self) -> Tensor:
        scores = torch.full((len(self.measured), len(self._game.nobody)), torch.nan, dtype=torch.float64)
        scores[self.measured] = self._game.finite(self._scored())
        return scores

    @cached_property
    def ensemble(self) -> Callable[[Tensor], Tensor] | None:
        """Scores means of outputs, from weights on the `measured` clients' models."""
        return self._game.scorer.ensemble([partial(self._model, place) for place in self._places])

    def shares(self, coalitions: Tensor) -> Tensor:
        """[coalitions, clients]: each one's part of the coalition's weight."""
        return normalised(coalitions * self._weights)

    def dominance(self, coalitions: Tensor) -> Tensor:
        """[coalitions, clients]: 1 for a client alone, falling to 0 at its share among everyone."""
        return dominance(self.shares(coalitions), normalised(self._weights))

    @abstractmethod
    def _model(self, place: int) -> State:
        """That client's solo model, for the scorer."""

    def _scored(self) -> Tensor:
        assert self.ensemble
        return self.ensemble(torch.eye(len(self._places)))


class SoloRuns(Solos):
    """The solo models that a run holds."""

    def __init__(self, history: History, game: ModelGame, weights: Tensor) -> None:
        held = torch.tensor([client in history.run.solos for client in history.clients])
        super().__init__(game, weights, held & (weights > 0))
        self._history, self._keys = history, [*history.roles.parameters, *history.roles.buffers]

    @cached_property
    def untrained(self) -> Tensor:  # type: ignore[override]
        """Which clients' solo models have the initial model's parameters."""
        initial, flags = self._history.run.initial(), torch.zeros_like(self.measured)
        for place in self._places:
            model = self._model(place)
            flags[place] = all(
                torch.equal(model[k], initial[k].to(model[k])) for k in self._history.roles.parameters
            )
        return flags

    def _scored(self) -> Tensor:
        if self.ensemble:
            return super()._scored()
        size = min(_MOST_STACKED, max(1, _STACKED_NUMBERS // max(1, self._history.matrix.parameters)))
        groups = (self._places[start : start + size] for start in range(0, len(self._places), size))
        return torch.cat([self._game.scorer.scores(self._batch(group)) for group in groups])

    def _model(self, place: int) -> State:
        """What the federation never changed, a solo run may not change either."""
        state = self._history.run.solo_model(self._history.clients[place])
        return {key: state[key].to(self._history.roles.dtype) for key in self._keys}

    def _batch(self, places: list[int]) -> ModelBatch:
        models = list(map(self._model, places))
        stacks = {key: torch.stack([model[key] for model in models]) for key in self._keys}
        return ModelBatch.of(self._history.run.initial(), stacks, self._history.roles)
