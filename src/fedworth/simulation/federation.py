"""Clients with data, and FedAvg among them."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedworth import progress
from fedworth.clients import Client, Spellings, as_client, in_order
from fedworth.errors import FedworthError, whole_number
from fedworth.files import PathLike
from fedworth.run import Recorder, Run, Solo
from fedworth.run.manifest import MANIFEST
from fedworth.run.reader import Simulation
from fedworth.run.servers import as_rule
from fedworth.run.states import State, digest, is_finite
from fedworth.scoring.module.network import find_device, private_copy
from fedworth.scoring.reading import read_examples
from fedworth.simulation.aggregation import Aggregator
from fedworth.simulation.trainers import choose_trainer
from fedworth.simulation.training import Job, Loss, Trainer, Training

# Each use of the seed has a stream of its own.
SPLIT, TURNOUT, ORDER, SOLO_ORDER = 1, 2, 3, 4


class Federation:
    """`clients` maps each name to its data; that and `test` are pairs (inputs, labels) or Datasets.

    Training starts from `model` as it is given. One seed fixes turnout, batch order and dropout,
    and they are the same in every coalition. Free riders report their size and train nothing.
    `about` is stored with a recorded run.
    """

    def __init__(
        self,
        model: nn.Module,
        clients: Mapping[Any, Any],
        test: Any,
        training: Training | None = None,
        *,
        seed: int = 0,
        free_riders: Collection[Client] = (),
        loss: Loss = nn.functional.cross_entropy,
        device: str | torch.device = "auto",
        about: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(training, Training | None):
            raise FedworthError(f"`training` must be a Training(...), not this {type(training).__name__}.")
        self.training, self.loss = training or Training(), loss
        self.seed, self.device = whole_number("The seed", seed, least=0), find_device(device)
        self.may_use_gpu = str(device) != "cpu"
        self.clients = in_order(map(as_client, clients))
        if not self.clients or not set(free_riders) <= set(self.clients):
            raise FedworthError("A federation needs clients, and its free riders must be among them.")
        Spellings().check(self.clients, "In the federation")
        self.free_riders = frozenset(free_riders)
        self.model = private_copy(model).cpu()
        self.initial = {key: tensor.clone() for key, tensor in self.model.state_dict().items()}
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise FedworthError("The model has no parameters to train.")

        dtype = next(self.model.parameters()).dtype
        held = [read_examples(clients[client], f"data of {client!r}", dtype) for client in self.clients]
        if len({inputs.shape[1:] for inputs, _ in held}) > 1:
            raise FedworthError("The clients' inputs differ in shape.")
        self.sizes = torch.tensor([len(inputs) for inputs, _ in held])
        self._starts = self.sizes.cumsum(0) - self.sizes
        self.data = torch.cat([inputs for inputs, _ in held]), torch.cat([targets for _, targets in held])
        self.test = read_examples(test, "test set", dtype)
        self._about = dict(about or {})
        if device == "auto" and self.device.type == "cuda":
            self._leave_a_gpu_that_fails()

    def _leave_a_gpu_that_fails(self) -> None:
        """The model or the loss may use NumPy, or hold tensors that `to` does not move."""
        try:
            _ = self.trainer
        except FedworthError as failure:
            self.device, self.may_use_gpu = find_device("cpu"), False
            logging.getLogger("fedworth").warning("Trying the CPU in place of the GPU. %s", failure)

    def on(self, device: str) -> Federation:
        """The same federation, trained on another device."""
        moved = copy.copy(self)
        moved.device = find_device(device)
        vars(moved).pop("trainer", None)
        return moved

    @cached_property
    def trainer(self) -> Trainer:
        inputs, labels = (tensor.to(self.device) for tensor in self.data)
        module = private_copy(self.model).to(self.device)
        return choose_trainer(module, (inputs, labels), self.training, self.loss, self.trial())

    def trial(self) -> Job:
        """A few steps from the initial model, to try things on."""
        rows = np.random.default_rng(0).permutation(len(self.data[1]))[: 2 * self.training.batch]
        return Job(
            {key: tensor[None] for key, tensor in self.initial.items()}, torch.from_numpy(rows)[None], 0
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a run keeps of the federation that made it."""
        riders = sorted(map(str, self.free_riders))
        made_from = [
            *self.data,
            *self.test,
            self.sizes,
            *self.initial.values(),
            self.clients,
            riders,
            self.model,
        ]
        return self._about | asdict(self.training) | {"seed": self.seed, "digest": digest(made_from)}

    def present(self, round_: int) -> list[int]:
        """The places in `clients` of those who take part in a round, counted from 0. Never nobody."""
        draws = np.random.default_rng([TURNOUT, self.seed, round_]).random(len(self.clients))
        places: list[int] = np.flatnonzero((draws < self.training.turnout) | (draws == draws.min())).tolist()
        return places

    def job(self, models: State, places: list[int], round_: int, stream: int = ORDER) -> Job:
        """One round of training on the pooled data of the clients at `places`."""
        rng = np.random.default_rng([stream, self.seed, round_, len(places), *places])
        trained = [place for place in places if self.clients[place] not in self.free_riders]
        rows = np.concatenate(
            [np.arange(0), *(np.arange(int(self.sizes[i])) + int(self._starts[i]) for i in trained)]
        )
        order = np.stack([rng.permutation(rows) for _ in range(self.training.epochs)])
        return Job(models, torch.from_numpy(order), int(rng.integers(2**63)))

    def train(self, jobs: list[Job], round_: int) -> Iterator[State]:
        for trained in self.trainer.train(jobs):
            if not all(map(is_finite, trained.values())):
                raise FedworthError(
                    f"Training diverged in round {round_ + 1}: a model's weights are no longer finite. "
                    f"Lower the learning rate from {self.training.rate:g}."
                )
            yield trained

    def aggregator(self, count: int, device: str | torch.device = "cpu") -> Aggregator:
        parameters = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        initial = {key: tensor.to(device) for key, tensor in self.initial.items()}
        return Aggregator(initial, count, as_rule(self.training.server), parameters)

    def record(self, path: PathLike, *, solo: bool = True, resume: bool = False) -> Run:
        """Train the whole federation, and record it.

        Args:
            path: The run's folder.
            solo: Whether each client first trains alone, for as many rounds as it will take part in.
                That costs one more federation, and changes nothing in the rounds.
            resume: Finish an interrupted recording, with solo runs if it has any.

        Returns:
            The run.
        """
        server, trainer, only = self.aggregator(1), self.trainer, torch.tensor([0])
        begun = Run(path) if resume and Path(path, MANIFEST).exists() else None
        if begun:
            self._catch_up(server, begun)
        simulation = Simulation(self.settings, *self.test)
        with Recorder(
            path, _single(server.models), resume=resume, simulation=simulation, server=self.training.server
        ) as recorder:
            if not recorder.rounds and (solo or (begun and begun.solos)):
                self._record_solos(recorder, begun.solos if begun else {})
            rounds = range(recorder.rounds, self.training.rounds)
            with progress.task(
                f"Training ({trainer.name})", sum(len(self.present(t)) for t in rounds)
            ) as advance:
                for round_ in rounds:
                    places, sent = self.present(round_), {}
                    jobs = [self.job(server.models, [place], round_) for place in places]
                    for place, trained in zip(places, self.train(jobs, round_), strict=True):
                        sent[self.clients[place]] = trained
                        advance(1)
                    weights = dict(zip(sent, self.sizes[places].tolist(), strict=True))
                    server.aggregate((only, weights[client], sent[client]) for client in sent)
                    models = {client: _single(trained) for client, trained in sent.items()}
                    recorder.add_round(models, weights, _single(server.models))
        return Run(path)

    def _record_solos(self, recorder: Recorder, held: Mapping[Client, tuple[Solo, ...]]) -> None:
        joined = Counter(place for round_ in range(self.training.rounds) for place in self.present(round_))
        missing = {
            place: {count, *(2**power for power in range(count.bit_length()))}
            - {solo.rounds for solo in held.get(self.clients[place], ())}
            for place, count in sorted(joined.items())
        }
        # A checkpoint lacks the server's state, so a solo run that was interrupted starts again.
        unfinished, together = [place for place in missing if missing[place]], self.trainer.models_at_once
        with progress.task(
            f"Training alone ({self.trainer.name})", sum(joined[place] for place in unfinished)
        ) as advance:
            for start in range(0, len(unfinished), together):
                group = {place: missing[place] for place in unfinished[start : start + together]}
                self._train_alone(recorder, group, advance)

    def _train_alone(
        self, recorder: Recorder, checkpoints: dict[int, set[int]], advance: Callable[[int], None]
    ) -> None:
        """Each client is a federation of one. Its batch order is not `Retrain`'s, which would flatter it."""
        servers, only = {place: self.aggregator(1) for place in checkpoints}, torch.tensor([0])
        for round_ in range(max(map(max, checkpoints.values()))):
            places = [place for place in checkpoints if round_ < max(checkpoints[place])]
            jobs = [self.job(servers[place].models, [place], round_, SOLO_ORDER) for place in places]
            for place, trained in zip(places, self.train(jobs, round_), strict=True):
                servers[place].aggregate([(only, 1.0, trained)])
                if round_ + 1 in checkpoints[place]:
                    recorder.add_solo(self.clients[place], _single(servers[place].models), rounds=round_ + 1)
                advance(1)

    def _catch_up(self, server: Aggregator, run: Run) -> None:
        """Aggregate the recorded rounds again, which also restores the server's state."""
        if (simulation := run.simulation()) is None or simulation.settings != self.settings:
            raise FedworthError(f"Cannot resume {run.path}: it was made with other data or settings.")
        for round_, group in groupby(run.steps(list(self.initial)), key=lambda step: step.round):
            steps = list(group)
            server.aggregate(
                (torch.tensor([0]), weight, {step.key: step.sent[slot][None] for step in steps})
                for slot, weight in enumerate(round_.weights.values())
            )
            server.models = {step.key: step.after[None].clone() for step in steps}


def _single(stacked: State) -> State:
    return {key: stack[0] for key, stack in stacked.items()}
