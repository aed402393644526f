"""What all games share whose utility is a model's score."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.estimators import Coalitions, Floats, Game
from fedworth.results import Provenance
from fedworth.run.states import digest, full_precision
from fedworth.updates import ModelBatch


class Scorer(Protocol):
    """All that a game knows of scoring."""

    provenance: Provenance
    folds: int
    classes: tuple[int, ...]
    sites: tuple[str, ...]
    batch: int  # the most models worth asking for at once
    shares_work: bool  # between the models of a batch, which makes a score depend slightly on the batch

    def scores(self, models: ModelBatch) -> Tensor:
        """[models, 1 + folds + classes + sites]. Higher is better, and a broken model scores NaN."""

    def cost(self) -> float:
        """About how many arithmetic operations one model takes."""

    def ingredients(self) -> Iterator[object]:
        """All that a score depends on besides the model."""


class ModelGame(Game):
    name: str
    revision = 1  # raised when the game's definition changes
    NOT_FINITE = "its model gives non-finite outputs on the test set"

    def __init__(self, scorer: Scorer, source: str) -> None:
        """`source` is a hash of what the coalitions' models are made from."""
        self.scorer, self._source = scorer, source
        self.folds, self.classes, self.sites = scorer.folds, scorer.classes, scorer.sites
        self.provenance = scorer.provenance.model_copy(update={"game": self.name})

    @abstractmethod
    def utilities(self, coalitions: Tensor) -> Tensor:
        """`scores`, in tensors."""

    def scores(self, coalitions: Coalitions) -> Floats:
        if coalitions.ndim != 2 or coalitions.shape[1] != len(self.clients):
            raise FedworthError(f"Coalitions must have the shape [coalitions, {len(self.clients)}].")
        with full_precision():
            return self.utilities(torch.tensor(coalitions)).numpy()

    def identity(self) -> str:
        return digest([self._source, self.name, self.revision, *self.scorer.ingredients()])
