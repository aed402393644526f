"""Writing a run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from filelock import FileLock, Timeout

from fedworth.clients import Client, as_client, in_order
from fedworth.errors import FedworthError, refusing
from fedworth.files import SCRATCH_PREFIX, PathLike, write_atomically
from fedworth.run import manifest
from fedworth.run.manifest import Manifest
from fedworth.run.reader import Run, Simulation
from fedworth.run.states import State, checked_state
from fedworth.run.tensor_files import write_tensors

_LOCK = ".recording"


class Recorder:
    """Stores a federated run in the folder `path`, one whole round at a time.

    An existing run is continued only with `resume=True` and an `initial` equal to its last
    aggregate, so running a script twice never joins two trainings.
    """

    def __init__(
        self,
        path: PathLike,
        initial: Mapping[str, Any],
        *,
        resume: bool = False,
        simulation: Simulation | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        state = checked_state(initial, "The initial model")
        self._lock = FileLock(self.path / _LOCK, mode=0o600, thread_local=False)
        with refusing(f"Cannot record in {path}", OSError):
            self._check_folder(resume)
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise FedworthError(f"Another recorder is writing to {path}. Close it first.") from None
            try:
                # Another recorder may have come and gone before the lock was ours.
                if self._check_folder(resume):
                    state = self._resume(state)
                else:
                    self._start(state, simulation)
                for leftover in self.path.glob(f"{SCRATCH_PREFIX}*"):
                    leftover.unlink()
            except BaseException:
                self.close()
                raise
        self._shapes = {key: tensor.shape for key, tensor in state.items()}

    @property
    def rounds(self) -> int:
        """How many rounds the run holds."""
        return Manifest.read(self.path / manifest.MANIFEST).rounds

    def add_round(
        self,
        models: Mapping[Any, Mapping[str, Any]],
        weights: Mapping[Any, SupportsFloat],
        aggregate: Mapping[str, Any],
    ) -> None:
        """Store one round. Once this returns the round is on the disk; if it raises, nothing changed.

        `models` are the clients' state dicts after local training, `weights` what the server
        weighted them by, and `aggregate` the server's new model. Leave out clients that took no part.
        """
        if not self._lock.is_locked:
            raise FedworthError("This recorder is closed. Open another with resume=True.")
        listed = Manifest.read(self.path / manifest.MANIFEST)
        number = listed.rounds + 1
        checked_weights = _checked_weights(models, weights, number)
        states = {
            str(slot): checked_state(models[client], f"In round {number}, client {client!r}", self._shapes)
            for slot, client in enumerate(checked_weights)
        }
        self._check_not_one_model(models, list(states.values()), number)
        states[manifest.AGGREGATE] = checked_state(
            aggregate, f"In round {number}, the aggregate", self._shapes
        )

        name = manifest.round_file(number)
        tensors = {f"{slot}/{key}": tensor for slot, state in states.items() for key, tensor in state.items()}
        digest = write_tensors(self.path / name, tensors, {"weights": list(checked_weights.items())})
        self._commit(Manifest(rounds=number, sha256=listed.sha256 | {name: digest}))

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_folder(self, resume: bool) -> bool:
        """Refuse a folder that is not ours to write in. Return whether it holds a run."""
        names = {entry.name for entry in self.path.iterdir()} if self.path.exists() else set()
        if manifest.MANIFEST in names and resume:
            Manifest.of(self.path)
            return True
        if manifest.MANIFEST in names:
            raise FedworthError(
                f"{self.path} already holds a run. Choose another folder, or resume to continue that one."
            )
        # A recorder that was killed while starting leaves these, and no round to lose.
        ours = {_LOCK, manifest.INITIAL, manifest.SIMULATION} if _LOCK in names else set()
        if any(name not in ours and not (ours and name.startswith(SCRATCH_PREFIX)) for name in names):
            raise FedworthError(f"{self.path} is not empty and is not a run. Choose a new or empty folder.")
        return False

    def _start(self, initial: State, simulation: Simulation | None) -> None:
        digests = {manifest.INITIAL: write_tensors(self.path / manifest.INITIAL, initial)}
        if simulation:
            test = {"inputs": simulation.inputs, "labels": simulation.labels}
            digests[manifest.SIMULATION] = write_tensors(
                self.path / manifest.SIMULATION, test, simulation.settings
            )
        self._commit(Manifest(rounds=0, sha256=digests))

    def _resume(self, initial: State) -> State:
        run = Run(self.path)
        latest = run.latest()
        given = checked_state(initial, "The model given as `initial`", run.shapes)
        for key, tensor in given.items():
            # The user's model holds the aggregate rounded to its own dtype.
            if tensor.is_floating_point() and not torch.equal(tensor, latest[key].to(tensor.dtype)):
                raise FedworthError(
                    f"Cannot resume {self.path} after round {len(run.rounds)}: `initial` differs from the "
                    f"last aggregate at {key!r}. Continue from fedworth.Run(path).latest(), "
                    "or record in a new folder."
                )
        return latest

    def _commit(self, listing: Manifest) -> None:
        with refusing(f"Cannot write {self.path / manifest.MANIFEST}", OSError):
            write_atomically(self.path / manifest.MANIFEST, listing.to_json())

    def _check_not_one_model(
        self, models: Mapping[Any, Mapping[str, Any]], states: list[State], number: int
    ) -> None:
        """Catch `models[client] = model.state_dict()` in a loop that goes on training `model`.

        Stored, that would look like clients who all did the same work, and pay them equally.
        """
        views = {id(next(iter(model.values()))) for model in models.values()}
        memories = {tuple(tensor.data_ptr() for tensor in state.values()) for state in states}
        if len(views) > 1 and len(memories) == 1:
            latest = Run(self.path).latest()
            if not all(
                torch.equal(tensor, latest[key].to(tensor.dtype)) for key, tensor in states[0].items()
            ):
                raise FedworthError(
                    f"In round {number}, all clients' state dicts are views of one model, so their own "
                    "training is lost. Keep copy.deepcopy(model.state_dict()) after each client trains."
                )


def _checked_weights(models: object, weights: object, number: int) -> dict[Client, float]:
    if not isinstance(models, Mapping) or not isinstance(weights, Mapping):
        raise FedworthError(f"In round {number}, `models` and `weights` must be dicts keyed by client.")
    for client in models.keys() ^ weights.keys():
        has, lacks = ("model", "weight") if client in models else ("weight", "model")
        raise FedworthError(f"In round {number}, client {client!r} has a {has} but no {lacks}.")
    checked = {}
    for client in in_order(map(as_client, models)):
        with refusing(
            f"In round {number}, the weight of client {client!r}", TypeError, ValueError, RuntimeError
        ):
            checked[client] = float(weights[client])
            if not 0 <= checked[client] < math.inf:
                raise ValueError(f"it must be finite and not negative, but is {checked[client]}.")
    if checked and not 0 < sum(checked.values()) < math.inf:
        raise FedworthError(
            f"In round {number}, the weights of {list(checked)} sum to {sum(checked.values()):g}, "
            "so the models have no weighted mean."
        )
    return checked
