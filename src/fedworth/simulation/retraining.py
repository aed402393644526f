"""The games that need the clients' data: the referees of all the others."""

from abc import abstractmethod
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedworth import progress
from fedworth.estimators import Coalitions, GameSpec
from fedworth.games.model_game import ModelGame
from fedworth.policy.terms import as_baseline
from fedworth.run.states import State, full_precision
from fedworth.scoring.metrics import MetricChoice
from fedworth.scoring.module.stack import room_on
from fedworth.scoring.setup import ScoringInputs, ScoringSetup
from fedworth.simulation.aggregation import Aggregator
from fedworth.simulation.federation import Federation
from fedworth.updates import ModelBatch

_SCORED_TOGETHER = 32  # a batch of unrelated models costs the square of their number


class _Retraining(ModelGame):
    @full_precision()
    def __init__(
        self, federation: Federation, metric: MetricChoice = "accuracy", baseline: str | float = "auto"
    ) -> None:
        """`metric` and `baseline` are as for `fedworth.value`."""
        self.federation, self.clients = federation, federation.clients
        inputs = ScoringInputs(
            federation.model, federation.test, None, metric, federation.seed, federation.device
        )
        setup = ScoringSetup(inputs, federation.initial, list(federation.initial))
        self._roles = setup.roles
        if setup.has_exclusive_classes:
            (tried,) = federation.train([federation.trial()], 0)
        else:  # only a trained model shows whether a yes-or-no output is a logit or a probability
            tried = self.models(np.ones((1, len(self.clients)), bool))
        ends = self._batch({key: torch.cat([federation.initial[key][None], s]) for key, s in tried.items()})
        super().__init__(
            setup.scorer(ends), repr(federation.settings), as_baseline(baseline), federation.sizes
        )
        self.make_spec = lambda: GameSpec(
            partial(_rebuild, type(self), federation.on("cpu"), metric, baseline),
            may_use_gpu=federation.may_use_gpu,
        )

        numbers = sum(tensor.numel() for tensor in federation.initial.values())
        room = max(1, room_on(federation.device) // (numbers * (2 + len(self.clients))))
        self.batch = min(federation.trainer.models_at_once, room)
        training = federation.training
        # Forward and backward, over the data of half the clients.
        passes = 3 * training.rounds * training.epochs * int(federation.sizes.sum()) / 2
        self.cost = 2 * numbers * passes

    @abstractmethod
    def train_round(self, server: Aggregator, coalitions: Coalitions, round_: int) -> None:
        """Take each coalition's model through one round, in place."""

    def utilities(self, coalitions: Tensor) -> Tensor:
        return torch.cat([self._scores(self.models(part.numpy())) for part in coalitions.split(self.batch)])

    def _scores(self, models: State) -> Tensor:
        parts = zip(*(stack.split(_SCORED_TOGETHER) for stack in models.values()), strict=True)
        return torch.cat([self.scorer.scores(self._batch(dict(zip(models, p, strict=True)))) for p in parts])

    def _batch(self, models: State) -> ModelBatch:
        return ModelBatch.of(self.federation.initial, models, self._roles)

    def models(self, coalitions: Coalitions) -> State:
        """Each coalition's trained model, stacked."""
        server = self.federation.aggregator(len(coalitions), self.federation.device)
        rounds = self.federation.training.rounds
        with progress.task(
            f"Training {len(coalitions)} models ({self.federation.trainer.name})", rounds
        ) as advance:
            for round_ in range(rounds):
                self.train_round(server, coalitions, round_)
                advance(1)
        return {key: stack.cpu() for key, stack in server.models.items()}


class Retrain(_Retraining):
    """FedAvg run again with only the coalition, from the same initial model and batch order."""

    name = "retrain"

    def train_round(self, server: Aggregator, coalitions: Coalitions, round_: int) -> None:
        federation, models = self.federation, server.models
        places = [place for place in federation.present(round_) if coalitions[:, place].any()]
        holders = [torch.from_numpy(np.flatnonzero(coalitions[:, place])) for place in places]
        # In the first round every coalition's member starts from the same model.
        jobs = [
            federation.job(
                {key: stack[rows if round_ else rows[:1]] for key, stack in models.items()}, [place], round_
            )
            for place, rows in zip(places, holders, strict=True)
        ]
        server.aggregate(
            zip(holders, federation.sizes[places].tolist(), federation.train(jobs, round_), strict=True)
        )


class Pooled(_Retraining):
    """Trained centrally on the coalition's pooled data, for rounds × local epochs."""

    name = "pooled"

    def train_round(self, server: Aggregator, coalitions: Coalitions, round_: int) -> None:
        models = server.models
        jobs = [
            self.federation.job({key: stack[[row]] for key, stack in models.items()}, places.tolist(), round_)
            for row, places in enumerate(map(np.flatnonzero, coalitions))
        ]
        for row, trained in enumerate(self.federation.train(jobs, round_)):
            for key, stack in trained.items():
                models[key][row] = stack[0]


def _rebuild(
    kind: type[_Retraining],
    federation: Federation,
    metric: MetricChoice,
    baseline: str | float,
    folder: Path,
    device: str,
) -> _Retraining:
    return kind(federation.on(device), metric, baseline)
