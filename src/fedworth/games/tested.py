"""What all games share whose utility is a model's score on a test set."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.estimators import Coalitions, Floats, Game
from fedworth.evaluators import Evaluator
from fedworth.results import Provenance
from fedworth.run.states import digest


@contextmanager
def full_precision() -> Iterator[None]:
    """Set the caller's autocast aside. It would round the scores, and cache stale weights."""
    with ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


class TestedGame(Game):
    __test__ = False  # despite the name, not for pytest to collect
    name: str
    revision = 1  # raised when the game's definition changes
    NOT_FINITE = "its model gives non-finite outputs on the test set"

    def __init__(self, evaluator: Evaluator, source: str) -> None:
        """`source` is a hash of what the coalitions' models are made from."""
        self.evaluator, self._source = evaluator, source
        metric = evaluator.metric
        self.folds, self.classes = metric.fold_count, metric.classes
        self.provenance = Provenance(
            game=self.name,
            metric=metric.name,
            higher_is_better=metric.higher_is_better,
            test_rows=evaluator.test.rows,
            evaluator=evaluator.name,
            device=str(evaluator.network.device),
        )

    @abstractmethod
    def utilities(self, members: Tensor) -> Tensor:
        """`scores`, in tensors."""

    @full_precision()
    def scores(self, coalitions: Coalitions) -> Floats:
        if coalitions.ndim != 2 or coalitions.shape[1] != len(self.clients):
            raise FedworthError(f"Coalitions must have the shape [coalitions, {len(self.clients)}].")
        return self.utilities(torch.tensor(coalitions)).numpy()

    def identity(self) -> str:
        return digest([self._source, self.revision, self.provenance, *self.evaluator.ingredients()])
