"""What all games over a recorded run share."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from fedworth.errors import FedworthError
from fedworth.estimators import Coalitions, Floats, Game
from fedworth.evaluators import Network, TestSet, choose_evaluator
from fedworth.evaluators.metrics import Metric
from fedworth.games.history import turns
from fedworth.mixtures import Mixtures, RecordedSpan
from fedworth.results import Provenance
from fedworth.run import Run
from fedworth.run.fedavg import check_fedavg

_COEFFICIENTS = 2**23  # held at once


class RecordedGame(Game):
    """A game that builds each coalition's model from the recorded updates, and tests it."""

    name: str
    NOT_FINITE = "its model gives non-finite outputs on the test set"

    def __init__(
        self,
        run: Run,
        model: nn.Module,
        test: Any,
        metric: type[Metric],
        seed: int,
        device: str | torch.device,
    ) -> None:
        self.clients, self.turns = run.clients, turns(run)
        network = Network(model, run.initial(), device)
        rows = TestSet(test, network.dtype, network.device, seed)
        parameters, buffers = network.parameters_and_buffers(run.changed_keys())
        check_fedavg(run, parameters)
        self.span = RecordedSpan(run, parameters, network.dtype).held()
        self._buffers = (
            RecordedSpan(run, buffers, network.dtype, differences=False).held() if buffers else None
        )
        self.batch = max(16, min(self.batch, _COEFFICIENTS // self.span.rows))

        ends = torch.tensor([[False], [True]]).expand(2, len(self.clients))
        recorded = self.start(2)
        recorded[1, [turn.step for turn in self.turns]] = 1
        self.evaluator = choose_evaluator(
            network, rows, metric, Mixtures(self.span, recorded, self.buffers(ends))
        )

        notes = self.prepare()
        if unrecorded := network.unrecorded():
            notes.append(
                f"The run does not hold {len(unrecorded)} of the model's trainable tensors, such as "
                f"{unrecorded[0]!r}. They were taken from the model as given."
            )
        self.provenance = Provenance(
            game=self.name,
            metric=self.evaluator.metric.name,
            run=run.fingerprint,
            test_rows=rows.rows,
            evaluator=self.evaluator.name,
            device=str(network.device),
            notes=tuple(notes),
        )

    @abstractmethod
    def prepare(self) -> list[str]:
        """Do the work that all coalitions share. Return what the reader of a result should know."""

    @abstractmethod
    def utilities(self, members: Tensor) -> Tensor:
        """`scores`, in tensors."""

    def scores(self, coalitions: Coalitions) -> Floats:
        if coalitions.ndim != 2 or coalitions.shape[1] != len(self.clients):
            raise FedworthError(f"Coalitions must have the shape [coalitions, {len(self.clients)}].")
        return self.utilities(torch.tensor(coalitions)).numpy()

    def start(self, count: int) -> Tensor:
        """The coefficients of `count` copies of the initial model."""
        coefficients = torch.zeros(count, self.span.rows, dtype=torch.float64)
        coefficients[:, 0] = 1
        return coefficients

    def buffers(self, members: Tensor, rounds: slice = slice(None)) -> Mixtures | None:
        """The members' mean in the last round that any of them joined.

        Sums of differences would not do: they can make a BatchNorm variance negative.
        """
        if self._buffers is None:
            return None
        coefficients = self.start(len(members))
        waiting = torch.ones(len(members), 1, dtype=torch.bool)
        for turn in reversed(self.turns[rounds]):
            shares = turn.shares(members) * waiting
            coefficients[:, turn.updates] = shares
            waiting &= ~shares.any(1, keepdim=True)
        coefficients[:, :1] = waiting
        return Mixtures(self._buffers, coefficients)
