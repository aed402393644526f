"""What all games share whose utility is a model's score."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.estimators import Coalitions, Floats, Game
from fedworth.results import Provenance
from fedworth.run.states import State, digest, full_precision
from fedworth.updates import ModelBatch

# A score this many times further from 0 than the real models' would drown all others in rounding.
_OVERFLOW = 1e6


class Sampler(Protocol):
    """Estimates the rows that a scorer gives, from windows of the shuffled test set."""

    rows: int  # of the test set
    jump: float  # see Game

    @property
    def references(self) -> Tensor:
        """The exact scores of the models that it was made with."""

    def scores(self, models: ModelBatch, draws: Tensor, lengths: Tensor) -> Tensor:
        """A row for each model, from its own window."""


class Scorer(Protocol):
    """All that a game knows of scoring. A row is [1 + folds + classes + sites], and higher is better."""

    provenance: Provenance
    folds: int
    classes: tuple[int, ...]
    sites: tuple[str, ...]
    site_rows: dict[str, float]
    batch: int  # the most models worth asking for at once
    shares_work: bool  # between the models of a batch, which makes a score depend slightly on the batch

    @property
    def ends(self) -> Tensor:
        """The scores of the initial and the final model."""

    def scores(self, models: ModelBatch) -> Tensor:
        """A row for each model. A broken one scores NaN."""

    def chance(self) -> Tensor | None:
        """The scores of the best constant prediction, where there is one."""

    def ensemble(self, models: Sequence[Callable[[], State]]) -> Callable[[Tensor], Tensor] | None:
        """A function that scores weighted means of the models' outputs, where there are outputs."""

    def sampler(self, references: Iterable[ModelBatch], count: int) -> Sampler | None:
        """Where a score can be estimated from a few rows. The `count` references span the models to come."""

    def cost(self) -> float:
        """About how many arithmetic operations one model takes."""

    def ingredients(self) -> Iterator[object]:
        """All that a score depends on besides the model."""


class ModelGame(Game):
    name: str
    revision = 1  # raised when the game's definition changes
    NOT_FINITE = "its model gives non-finite outputs on the test set"

    def __init__(self, scorer: Scorer, source: str, baseline: str | float, weights: Tensor) -> None:
        """`source` is a hash of what the coalitions' models are made from, and `weights` are the clients'."""
        self.scorer, self._source, self.weights = scorer, source, weights
        self.folds, self.classes, self.sites = scorer.folds, scorer.classes, scorer.sites
        self.initial = scorer.ends[0]
        self.nobody = _baseline_scores(scorer, baseline)
        self._limit = _OVERFLOW * max(1.0, float(scorer.ends[:, 0].abs().max()))
        facts = {"game": self.name, "revision": self.revision, "baseline": baseline}
        self.provenance = scorer.provenance.model_copy(update=facts | {"initial": float(self.initial[0])})

    @abstractmethod
    def utilities(self, coalitions: Tensor) -> Tensor:
        """`scores` in tensors, for coalitions that have some weight."""

    def scores(self, coalitions: Coalitions) -> Floats:
        if coalitions.ndim != 2 or coalitions.shape[1] != len(self.clients):
            raise FedworthError(f"Coalitions must have the shape [coalitions, {len(self.clients)}].")
        asked = torch.tensor(coalitions)
        # Split by round, the step from the initial model to the baseline falls in the first.
        by_round = torch.eye(1, len(self.rounds), dtype=torch.float64)[0] * (self.nobody[0] - self.initial[0])
        scores = torch.cat([self.nobody, by_round]).repeat(len(asked), 1)
        if (weighted := asked[:, self.weights > 0].any(1)).any():
            with full_precision():
                scores[weighted] = self.finite(self.utilities(asked[weighted]))
        return scores.numpy()

    def finite(self, scores: Tensor) -> Tensor:
        """The same rows, but all NaN where one has overflowed."""
        return scores.where((scores.abs() <= self._limit).all(1, keepdim=True), torch.nan)

    def identity(self) -> str:
        return digest([self._source, self.name, self.revision, self.nobody, *self.scorer.ingredients()])


def _baseline_scores(scorer: Scorer, baseline: str | float) -> Tensor:
    initial = scorer.ends[0]
    if not isinstance(baseline, str):
        score = baseline if scorer.provenance.higher_is_better else -baseline
        parts = initial[1 + scorer.folds :]
        return torch.cat(
            [initial.new_full((1 + scorer.folds,), score), parts + (score - parts.sum()) / max(1, len(parts))]
        )
    chance = None if baseline == "initial" else scorer.chance()
    if baseline == "chance" and chance is None:
        raise FedworthError(
            "The baseline `chance` needs the test set's labels, and a metric that can score a constant "
            "prediction. Give that score as a number, or use the baseline `initial`."
        )
    return chance if chance is not None and (baseline == "chance" or chance[0] > initial[0]) else initial
