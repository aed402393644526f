"""Writing a run."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from filelock import FileLock, Timeout

from fedworth.clients import Spellings, as_client
from fedworth.errors import FedworthError, refusing, whole_number
from fedworth.files import SCRATCH_PREFIX, PathLike, flush, write_atomically
from fedworth.policy import PolicyChoice
from fedworth.run import manifest
from fedworth.run.headers import Header, RoundHeader, RunHeader, SoloHeader
from fedworth.run.lock import OPEN_ENDED
from fedworth.run.manifest import Manifest
from fedworth.run.reader import Run, Simulation
from fedworth.run.servers import ServerRule
from fedworth.run.states import State, checked_state, first_difference
from fedworth.run.tensor_files import TensorFile, write_tensors
from fedworth.run.validation import check_folder, checked_terms, checked_weights

# Disk space held back while recording, so that a full disk can still be reported.
_SPARE, _SPARE_BYTES = f"{SCRATCH_PREFIX}-spare", 2048


class Recorder:
    """Stores a federated run in the folder `path`, one whole round at a time.

    An existing run is continued only with `resume=True` and an `initial` equal to its last
    aggregate, so running a script twice never joins two trainings.

    `server` is the rule that turns the mean update into the server's step: FedAvg unless given,
    and "other" for one that fedworth does not know.
    `policy` is the one agreed before training, its file or its hash. `columns` and `classes` name the
    model's inputs and outputs in order, so that a test table is matched by name. A resumed run keeps these.
    """

    def __init__(
        self,
        path: PathLike,
        initial: Mapping[str, Any],
        *,
        resume: bool = False,
        server: ServerRule | str | None = None,
        policy: PolicyChoice = None,
        columns: Iterable[Any] | None = None,
        classes: Iterable[Any] | None = None,
        simulation: Simulation | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        state = checked_state(initial, "The initial model")
        terms = checked_terms(server, policy, columns, classes)
        self._failed = False
        self._spellings = Spellings()
        self._lock = FileLock(self.path / manifest.LOCK, mode=0o600, thread_local=False)
        with refusing(f"Cannot record in {path}", OSError):
            check_folder(self.path, resume)
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise FedworthError(f"Another recorder is writing to {path}. Close it first.") from None
            try:
                # Another recorder may have come and gone before the lock was ours.
                if check_folder(self.path, resume):
                    state = self._resume(state, terms)
                else:
                    self._start(state, terms, simulation)
                for leftover in self.path.glob(f"{SCRATCH_PREFIX}*"):
                    leftover.unlink()
                self._drop_unlisted_solos()
                # If the disk is full already, the first round will say so.
                with suppress(OSError):
                    write_atomically(self.path / _SPARE, " " * _SPARE_BYTES)
            except BaseException:
                self.close()
                raise
        self._shapes = {key: tensor.shape for key, tensor in state.items()}

    @property
    def rounds(self) -> int:
        """How many rounds the run holds."""
        return self._listed().rounds

    def add_round(
        self,
        models: Mapping[Any, Mapping[str, Any]] | None,
        weights: Mapping[Any, SupportsFloat],
        aggregate: Mapping[str, Any],
        *,
        authenticated: Collection[Any] | None = None,
        fresh_server: bool = False,
        skipped: int = 0,
        computed: bool = False,
        other_rule: bool = False,
    ) -> None:
        """Store one round. Once this returns the round is on the disk; if it raises, nothing changed.

        `models` are the clients' state dicts after local training, `weights` what the server
        weighted them by, and `aggregate` the server's new model. Leave out clients that took no part.
        `models` is None where the server never saw them, as under secure aggregation.

        `authenticated` lists the clients who proved their identity. `fresh_server` says that the
        server lost its momentum just before this round, as in a restart. `skipped` is how many
        earlier rounds FedAdam's bias correction counts although they took no step. `computed` says
        that `aggregate` is not the server's own, but was worked out from `models`. `other_rule` says
        that the server departed from the run's rule, so that the run is valued from its solo runs.
        """
        self._check_open()
        if self._failed:
            raise FedworthError("This run was marked incomplete, and a run cannot go on past a gap.")
        listed = self._listed()
        number = listed.rounds + 1
        counted = checked_weights(models, weights, number)
        self._spellings.check(counted, f"In round {number}")
        header = RoundHeader(
            weights=list(counted.items()),
            authenticated=None if authenticated is None else [c for c in counted if c in authenticated],
            fresh_server=bool(fresh_server) or number == 1,
            skipped=skipped,
            computed=computed,
            has_models=models is not None or not counted,
            other_rule=other_rule,
        )
        states = {}
        if models is not None:
            for slot, client in enumerate(counted):
                owner = f"In round {number}, client {client!r}"
                states[str(slot)] = checked_state(models[client], owner, self._shapes)
            self._check_not_one_model(models, list(states.values()), number)
        states[manifest.AGGREGATE] = checked_state(
            aggregate, f"In round {number}, the aggregate", self._shapes
        )

        tensors = {f"{slot}/{key}": tensor for slot, state in states.items() for key, tensor in state.items()}
        self._add(listed, manifest.round_file(number), tensors, header)
        self._spellings.add(counted)
        # Training was taken up again from the last intact round, so nothing is missing any more.
        (self.path / manifest.INCOMPLETE).unlink(missing_ok=True)

    def add_solo(self, client: Any, model: Mapping[str, Any], *, rounds: int) -> None:
        """Store a checkpoint of what a client made by training alone, from the initial model.

        Once this returns it is on the disk; if it raises, nothing changed. The same checkpoint may
        be added again, as after a resume, but is never replaced by another. One that is added after
        its client's first round is marked late, since the client has seen a global model by then.

        Args:
            client: Spelled as in the rounds.
            model: Its state dict. A key that is left out has the initial model's tensor.
            rounds: How many rounds of the federation's own recipe it has trained alone.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as path, Recorder(path, {"w": torch.zeros(1)}) as recorder:
        ...     recorder.add_solo("alice", {"w": torch.ones(1)}, rounds=4)
        ...     Run(path).solos
        {'alice': (Solo(rounds=4, after_round=0, late=False),)}
        """
        self._check_open()
        if self._failed:
            # The run no longer knows who has seen a global model, so a late solo run would pass as on time.
            raise FedworthError("This run was marked incomplete, and takes no more solo runs.")
        client, rounds = as_client(client), whole_number("A solo run's `rounds`", rounds, 1)
        self._spellings.check([client], "In a solo run")
        owner = f"The solo model of {client!r} after round {rounds}"
        state = checked_state(model, owner, self._shapes)
        listed, name = self._listed(), manifest.solo_file(client, rounds)
        if name in listed.sha256:
            initial = dict(TensorFile(self.path / manifest.INITIAL))
            if key := first_difference(initial | state, initial | dict(TensorFile(self.path / name))):
                raise FedworthError(
                    f"{owner} is already recorded, with other numbers at {key!r}. Nothing in a run is "
                    "replaced: skip the checkpoints in fedworth.Run(path).solos, or record in a new folder."
                )
            return
        try:
            self._add(
                listed, name, state, SoloHeader(client=client, rounds=rounds, after_round=listed.rounds)
            )
        except BaseException:
            with suppress(OSError, FedworthError):
                self._drop_unlisted_solos()
            raise
        self._spellings.add([client])

    def mark_incomplete(self, reason: str) -> None:
        """Note that training goes on unrecorded, so that nobody values the run by mistake.

        This needs no free space on the disk. The first reason given stands.
        """
        if self._failed:
            return
        self._failed = True
        spare, mark = self.path / _SPARE, self.path / manifest.INCOMPLETE
        # A copy-on-write file system may refuse even this. The file's name alone is the mark.
        with suppress(OSError), os.fdopen(os.open(spare, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(reason.encode(errors="replace")[:_SPARE_BYTES])
            file.truncate()
        with refusing(f"Cannot mark {self.path} as incomplete", OSError):
            spare.replace(mark)
            flush(mark)

    def expect_no_close(self) -> None:
        """Let this process value the run while it is open, where nobody can tell when training ends."""
        OPEN_ENDED.add(self._lock)

    def close(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                (self.path / _SPARE).unlink()
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, initial: State, terms: RunHeader, simulation: Simulation | None) -> None:
        digests = {manifest.INITIAL: write_tensors(self.path / manifest.INITIAL, initial, terms.stored())}
        if simulation:
            test = {"inputs": simulation.inputs, "labels": simulation.labels}
            digests[manifest.SIMULATION] = write_tensors(
                self.path / manifest.SIMULATION, test, simulation.settings
            )
        self._commit(Manifest(rounds=0, sha256=digests, version=terms.version))

    def _resume(self, initial: State, terms: RunHeader) -> State:
        run = Run(self.path)
        for term in sorted(terms.model_fields_set):
            if getattr(terms, term) != getattr(run, term):
                raise FedworthError(
                    f"Cannot resume {self.path} with the {term} {getattr(terms, term)}: it was begun with "
                    f"{getattr(run, term)}. Keep that, or record in a new folder."
                )
        latest = run.latest()
        given = checked_state(initial, "The model given as `initial`", run.shapes)
        if key := first_difference(given, latest):
            raise FedworthError(
                f"Cannot resume {self.path} after round {len(run.rounds)}: the initial model differs from "
                f"the last aggregate at {key!r}. Continue from fedworth.Run(path).latest(), "
                "or record in a new folder."
            )
        self._spellings.add([*run.clients, *run.solos])
        return latest

    def _check_open(self) -> None:
        if not self._lock.is_locked:
            raise FedworthError("This recorder is closed. Open another with resume=True.")

    def _listed(self) -> Manifest:
        return Manifest.read(self.path / manifest.MANIFEST)

    def _add(self, listed: Manifest, name: str, tensors: State, header: Header) -> None:
        digest = write_tensors(self.path / name, tensors, header.stored())
        self._commit(listed.adding(name, digest, header.version))

    def _drop_unlisted_solos(self) -> None:
        """An unlisted round is replaced by the next. A solo model's name may never come again."""
        for name in (
            set(manifest.solo_files(path.name for path in self.path.iterdir())) - self._listed().sha256.keys()
        ):
            (self.path / name).unlink()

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
