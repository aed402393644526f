"""Building a run from checkpoints that already exist."""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import nn

from fedworth import progress
from fedworth.aggregation.mean import weighted_mean
from fedworth.errors import FedworthError, refusing
from fedworth.files import SCRATCH_PREFIX, PathLike
from fedworth.integrations.array_files import read_checkpoint
from fedworth.integrations.arrays import masks, named, plus, without
from fedworth.integrations.listing import ListedRound, read_listing
from fedworth.policy import PolicyChoice
from fedworth.run import Recorder, Run
from fedworth.run.servers import Other, ServerRule, as_rule
from fedworth.run.states import State, checked_state


def record(
    listing: PathLike,
    path: PathLike,
    *,
    initial: PathLike | None = None,
    keys: Iterable[str] | nn.Module | None = None,
    differences: bool = False,
    server: ServerRule | str = "fedavg",
    policy: PolicyChoice = None,
    columns: Iterable[str] | None = None,
    classes: Iterable[str] | None = None,
) -> Run:
    """Make the run `path` from a table of round, client, weight and file. It appears whole or not at all.

    `initial` is the model before the first round, unless the table lists it. `keys`, or the model itself,
    names arrays that are only numbered. With `differences`, the clients' files hold updates and not models.

    A row whose round is `solo` or `solo 4` gives a solo run's whole model. Whoever lists it vouches
    that its client had seen no global model, so it counts as on time.
    """
    path, rule = Path(path), as_rule(server)
    with refusing(f"Cannot record in {path}", OSError):
        if path.exists() and any(path.iterdir()):
            raise FedworthError(f"{path} is not empty. Choose a new or empty folder.")
    with refusing(f"Cannot read the files that {listing} lists", OSError, RuntimeError, ValueError):
        listed = read_listing(Path(listing))
        first, rounds = _split(listed.rounds, initial, listing)
    for round_ in rounds:
        if not round_.aggregate and (isinstance(rule, Other) or not round_.files):
            raise FedworthError(
                f"Round {round_.number} lists no global model, and none can be worked out without "
                f"{'a known server rule' if round_.files else 'the files of its clients'}. Add its row."
            )
        if not round_.aggregate and not rule.is_plain:
            raise FedworthError(
                f"Round {round_.number} lists no global model, which {rule} needs for its check."
            )

    with refusing(f"Cannot record in {path}", OSError):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=SCRATCH_PREFIX) as scratch:
            draft, files = Path(scratch, "run"), _Files(first, keys)
            with Recorder(
                draft, files.initial, server=rule, policy=policy, columns=columns, classes=classes
            ) as recorder:
                _add_solos(recorder, listed.solos, files)
                _add_rounds(recorder, rounds, files, differences)
            if target.exists():
                target.rmdir()
            draft.rename(target)
    return Run(path)


def _split(
    rounds: list[ListedRound], initial: PathLike | None, listing: PathLike
) -> tuple[Path, list[ListedRound]]:
    """The initial model, and the rounds that follow it."""
    listed = None if rounds[0].weights else rounds[0].aggregate
    if initial is not None and listed and Path(initial).resolve() != listed.resolve():
        raise FedworthError(f"{listing} already gives the initial model as {listed}. Leave out --initial.")
    if listed:
        return listed, rounds[1:]
    if initial is None:
        raise FedworthError(
            f"{listing} does not give the model that training began from. Add a row for the client "
            f"'global' in round {rounds[0].number - 1}, or pass --initial."
        )
    return Path(initial), rounds


class _Files:
    """Reads checkpoints of one model."""

    def __init__(self, initial: Path, keys: Iterable[str] | nn.Module | None) -> None:
        self._keys = keys if keys is None or isinstance(keys, nn.Module) else list(keys)
        self._shapes: dict[str, torch.Size] = {}
        state = self._named(initial)
        self._masks = masks(state)
        self.initial = checked_state(without(state, self._masks), f"The initial model ({initial})")
        self._shapes = {key: tensor.shape for key, tensor in self.initial.items()}

    def read(self, file: Path, owner: str) -> State:
        return checked_state(without(self._named(file), self._masks), f"{owner} ({file})", self._shapes)

    def _named(self, file: Path) -> State:
        with refusing(f"Cannot use {file}", TypeError):
            return named(
                read_checkpoint(file, self._shapes), self._keys, f"Name those of {file} with --model."
            )


def _add_solos(recorder: Recorder, solos: Mapping[tuple[str, int], Path], files: _Files) -> None:
    with progress.task("Recording solo runs", len(solos)) as advance:
        for (client, rounds), file in sorted(solos.items()):
            recorder.add_solo(client, files.read(file, f"The solo model of {client!r}"), rounds=rounds)
            advance(1)


def _add_rounds(recorder: Recorder, rounds: list[ListedRound], files: _Files, differences: bool) -> None:
    model = files.initial
    with progress.task("Recording", len(rounds)) as advance:
        for round_ in rounds:
            where = f"In round {round_.number},"
            if round_.weights and not any(round_.weights.values()):
                raise FedworthError(f"{where} the weights of {list(round_.weights)} are all 0.")
            models = {
                client: files.read(file, f"{where} client {client!r}")
                for client, file in round_.files.items()
            }
            if differences:
                models = {client: plus(model, update) for client, update in models.items()}
            if round_.aggregate:
                aggregate = files.read(round_.aggregate, f"{where} the global model")
            else:
                aggregate = _mean(model, models, round_.weights)
            recorder.add_round(models or None, round_.weights, aggregate, computed=not round_.aggregate)
            model = model | aggregate
            advance(1)


def _mean(before: State, models: Mapping[str, State], weights: Mapping[str, float]) -> State:
    clients = sorted(models)  # so that the order of the rows cannot change a bit
    return {
        key: weighted_mean((models[c].get(key, old) for c in clients), map(weights.__getitem__, clients)).to(
            old
        )
        for key, old in before.items()
        if any(key in model for model in models.values())
    }
