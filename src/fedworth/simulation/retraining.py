"""The games that need the clients' data: the referees of all the others."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedworth import progress
from fedworth.estimators import Coalitions, GameSpec
from fedworth.games.model_game import ModelGame
from fedworth.run.states import State, full_precision
from fedworth.scoring import Network, TestSet, choose_scorer
from fedworth.scoring.metrics import MetricChoice, find_metric
from fedworth.simulation.aggregation import Aggregator
from fedworth.simulation.federation import Federation
from fedworth.updates import ModelBatch

_STACKED_NUMBERS = 2**27


class _Retraining(ModelGame):
    @full_precision()
    def __init__(self, federation: Federation, metric: MetricChoice = "accuracy") -> None:
        self.federation, self.clients = federation, federation.clients
        network = Network(federation.model, federation.initial, federation.device)
        test = TestSet(federation.test, network.dtype, network.device, federation.seed)
        self._keys = network.parameters_and_buffers(list(federation.initial))
        self._dtype, self._metric = network.dtype, metric
        if network(test.batches[0]).shape[1] > 1:
            (tried,) = federation.train([federation.trial()], 0)
        else:  # only a trained model shows whether a single output is a logit or a probability
            tried = self.models(np.ones((1, len(self.clients)), bool))
        ends = self._batch(
            {key: torch.cat([federation.initial[key][None], stack]) for key, stack in tried.items()}
        )
        super().__init__(choose_scorer(network, test, find_metric(metric), ends), repr(federation.settings))

        numbers = sum(tensor.numel() for tensor in federation.initial.values())
        room = max(1, _STACKED_NUMBERS // (numbers * (2 + len(self.clients))))
        self.batch = min(federation.trainer.models_at_once, room)
        training = federation.training
        # Forward and backward, over the data of half the clients.
        passes = 3 * training.rounds * training.epochs * int(federation.sizes.sum()) / 2
        self.cost = 2 * numbers * passes

    @abstractmethod
    def train_round(self, server: Aggregator, coalitions: Coalitions, round_: int) -> None:
        """Take each coalition's model through one round, in place."""

    def utilities(self, coalitions: Tensor) -> Tensor:
        return torch.cat(
            [
                self.scorer.scores(self._batch(self.models(part.numpy())))
                for part in coalitions.split(self.batch)
            ]
        )

    def spec(self) -> GameSpec:
        return GameSpec(
            partial(_rebuild, type(self), self.federation.on("cpu"), self._metric),
            may_use_gpu=self.federation.may_use_gpu,
        )

    def models(self, coalitions: Coalitions) -> State:
        """Each coalition's trained model, stacked."""
        server = self.federation.aggregator(len(coalitions))
        rounds = self.federation.training.rounds
        with progress.task(
            f"Training {len(coalitions)} models ({self.federation.trainer.name})", rounds
        ) as advance:
            for round_ in range(rounds):
                self.train_round(server, coalitions, round_)
                advance(1)
        return server.models

    def _batch(self, models: State) -> ModelBatch:
        (parameters, buffers), initial = self._keys, self.federation.initial
        start = torch.cat([initial[key].flatten() for key in parameters]).to(self._dtype)
        flat = torch.cat([models[key].reshape(len(models[key]), -1) for key in parameters], dim=1)
        batch = ModelBatch.displaced(start, flat - start, {key: initial[key].shape for key in parameters})
        return replace(
            batch,
            overrides=ModelBatch.of(initial, {key: models[key] for key in buffers}, self._dtype)
            if buffers
            else None,
        )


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
    kind: type[_Retraining], federation: Federation, metric: MetricChoice, folder: Path, device: str
) -> _Retraining:
    return kind(federation.on(device), metric)
