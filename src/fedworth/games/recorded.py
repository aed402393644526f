"""What all games over a recorded run share."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedworth.estimators import Recipe
from fedworth.evaluators import Network, TestSet, choose_evaluator
from fedworth.evaluators.metrics import MetricFactory
from fedworth.games.coalition_servers import ServerReplay
from fedworth.games.evidence import Evidence, weigh_evidence
from fedworth.games.history import rows_of_global, turns
from fedworth.games.tested import TestedGame, full_precision
from fedworth.mixtures import Mixtures, RecordedSpan
from fedworth.run import Run
from fedworth.run.fedavg import check_fedavg
from fedworth.run.manifest import MANIFEST

_COEFFICIENTS = 2**23  # held at once
_BATCH_COST = 4e12
_BULK = 1024  # enough models to spread the cost of the perceptron evaluator's basis


class RecordedGame(TestedGame):
    """A game that builds each coalition's model from the recorded updates, and tests it."""

    models_per_coalition = 1

    @full_precision()
    def __init__(
        self,
        run: Run,
        model: nn.Module,
        test: Any,
        metric: MetricFactory,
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

        ends = torch.tensor([[False], [True]]).expand(2, len(self.clients))
        recorded = self.start(2)
        recorded[1, rows_of_global(self.turns, len(self.turns))] = 1
        models = Mixtures(self.span, recorded, self.buffers(ends))
        super().__init__(choose_evaluator(network, rows, metric, models), run.fingerprint)

        self.divisible = self.evaluator.name == "general"
        self.reads_files = not self.span.fits or not (self._buffers or self.span).fits
        self._folder, self._metric, self._seed = run.path, metric, seed
        self._may_use_gpu = str(device) != "cpu"
        self.servers = None if run.server.is_plain else ServerReplay(run, self.turns, self.span)
        notes = self.prepare()
        if unrecorded := network.unrecorded():
            notes.append(
                f"The run does not hold {len(unrecorded)} of the model's trainable tensors, such as "
                f"{unrecorded[0]!r}. They were taken from the model as given."
            )
        self.provenance = self.provenance.model_copy(update={"run": run.fingerprint, "notes": tuple(notes)})
        self.cost = self.evaluator.cost() * self.models_per_coalition
        numbers = self.span.parameters if self.servers else self.span.rows
        # A batch is what an interruption can lose.
        self.batch = max(
            12, min(self.batch, _COEFFICIENTS // max(1, numbers), int(_BATCH_COST / max(1, self.cost)))
        )
        self.bulk = 1 if self.divisible or self.servers else min(self.batch, _BULK)

    @abstractmethod
    def prepare(self) -> list[str]:
        """Do the work that all coalitions share. Return what the reader of a result should know."""

    def recipe(self) -> Recipe:
        module, test = self.evaluator.network.module, self.evaluator.test.examples
        return Recipe(
            partial(_rebuild, type(self), module, test, self._metric, self._seed),
            (*sorted(self._folder.glob("*.safetensors")), self._folder / MANIFEST),
            self._may_use_gpu,
        )

    @cached_property
    def coordinates(self) -> Tensor:
        """A short vector for each row of the span, and last for a row of ones, with their inner products."""
        return self.span.coordinates()

    @cached_property
    def evidence(self) -> Evidence:
        return weigh_evidence(self.turns, self.span, self.coordinates, len(self.clients))

    def start(self, count: int, rows: int | None = None) -> Tensor:
        """The coefficients of `count` copies of the initial model."""
        coefficients = torch.zeros(count, rows or self.span.rows, dtype=torch.float64)
        coefficients[:, 0] = 1
        return coefficients

    def displaced(self, displacements: Tensor, buffers: Mixtures | None) -> Mixtures:
        """The models at the initial one plus each row of `displacements`, [models, parameters]."""
        assert self.servers
        return replace(
            Mixtures.displaced(self.servers.vectors[0], displacements, self.span.shapes), apart=buffers
        )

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


def _rebuild(
    kind: type[RecordedGame],
    model: nn.Module,
    test: Any,
    metric: MetricFactory,
    seed: int,
    folder: Path,
    device: str,
) -> RecordedGame:
    return kind(Run(folder), model, test, metric, seed, device)
