"""Recording inside someone else's training loop, which must go on whatever happens here."""

import errno
import logging
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedworth.aggregation.check import averaged_keys, check_aggregates
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike
from fedworth.integrations.arrays import masks, without
from fedworth.policy import PolicyChoice
from fedworth.run import Recorder, Run
from fedworth.run.manifest import INCOMPLETE
from fedworth.run.servers import ServerRule
from fedworth.run.states import State, checked_state, first_difference
from fedworth.run.validation import check_folder, checked_terms

ROBUST = "a robust rule keeps or drops updates by comparing them, so it is no weighted mean"
NOISY = "clipping and noise put things into the aggregate that no client sent"
SECRET = "secure aggregation hides the clients' models from the server"
RELAY = "clients train one after another or among themselves, so the server takes no mean"

_open: "weakref.WeakValueDictionary[Path, LiveRecording]" = weakref.WeakValueDictionary()


def unsupported(name: str, reason: str) -> FedworthError:
    return FedworthError(
        f"A federation that uses {name} cannot be valued: {reason}. "
        "Use FedAvg, FedProx, FedAvgM, FedAdam, FedYogi or FedAdagrad."
    )


class LiveRecording:
    """A recorder whose failures are logged, and mark the run as incomplete.

    Only a mistake in the setup is raised, and only before the first round has been trained.
    """

    def __init__(
        self, path: PathLike, server: ServerRule, resume: bool, policy: PolicyChoice, log: logging.Logger
    ) -> None:
        self.path, self.server, self.log = Path(path).expanduser().absolute(), server, log
        self._resume, self._policy = resume, checked_terms(server, policy).policy
        with refusing(f"Cannot record in {self.path}", OSError):
            check_folder(self.path, resume)
        self.model: State = {}  # the global model
        self.proven: set[object] = set()  # everyone who was ever authenticated
        self.failure: str | None = None
        self.added = 0  # rounds, by this process
        self._recorder: Recorder | None = None
        self._masks: set[str] = set()
        self._steps = 0  # since the server was last fresh

    @property
    def begun(self) -> bool:
        return self._recorder is not None or self.failure is not None

    def begin(self, initial: State) -> None:
        self._masks = masks(initial)
        initial = without(initial, self._masks)
        # Flower never says that training is over, so this process's last strategy may still hold the run.
        if self._resume and (earlier := _open.get(self.path)):
            earlier.close()
        try:
            self._recorder = Recorder(
                self.path, initial, resume=self._resume, server=self.server, policy=self._policy
            )
        except FedworthError as error:
            # A server that restarts after its recording failed is ahead of the run, through no mistake.
            if not _is_full_disk(error) and not (self.path / INCOMPLETE).exists():
                raise
            self.fail(str(error))
            return
        _open[self.path] = self
        weakref.finalize(self, self._recorder.close)
        with self.guarded():
            run = Run(self.path)
            self.model = run.latest()
            for round_ in run.rounds:
                self._steps = self._steps * (not round_.fresh_server) + bool(round_.weights)
                self.proven |= round_.authenticated or set()
            self.log.info("fedworth: recording in %s, from round %d", self.path, len(run.rounds) + 1)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """RoundIndex whatever goes wrong in the block into the end of the recording."""
        try:
            yield
        except Exception as error:
            self.fail(str(error) if isinstance(error, FedworthError) else repr(error))

    def check_sent(self, sent: State) -> None:
        """Updates mean nothing unless the clients began from the last recorded aggregate."""
        if key := first_difference(self._checked(sent, "The model sent to the clients"), self.model):
            raise FedworthError(
                f"The model sent to the clients differs from the last aggregate at {key!r}. "
                "Something changed it outside the recorded strategy, as a wrapper that adds noise does."
            )

    def add_round(
        self,
        models: Mapping[str, State],
        weights: Mapping[str, float],
        aggregate: State | None,
        authenticated: Collection[str],
        fresh_server: bool,
        count: int | None = None,
    ) -> None:
        """`aggregate` is None if the model stayed. `count` is the server's own, if it is not its steps."""
        if self._recorder is None or self.failure:
            return
        aggregate = self.model if aggregate is None else without(aggregate, self._masks)
        steps = 0 if fresh_server else self._steps
        self._recorder.add_round(
            {client: without(model, self._masks) for client, model in models.items()},
            weights,
            aggregate,
            authenticated=authenticated,
            fresh_server=fresh_server,
            skipped=0 if count is None else count - steps,
        )
        self.model |= {key: t.clone() for key, t in self._checked(aggregate, "The aggregate").items()}
        self._steps, self.added = steps + bool(models), self.added + 1
        self.proven |= set(authenticated)
        if self.added <= 2 and self._recorder.rounds <= 2:
            self._warn_of_another_rule()

    def fail(self, reason: str) -> None:
        if self.failure:
            return
        self.failure = reason
        outcome = "Nothing is recorded."
        if self._recorder:
            outcome = "The run is marked incomplete, and later rounds are not recorded."
            try:
                self._recorder.mark_incomplete(reason)
            except FedworthError as error:
                outcome = f"The run lacks the later rounds, but does not say so. {error}"
            self._recorder.close()
        self.log.error(
            "fedworth: RECORDING FAILED in %s. Training goes on. %s %s", self.path, outcome, reason
        )

    def remind(self) -> None:
        """One line in a long log is easy to miss."""
        if self.failure:
            self.log.error("fedworth: THIS ROUND IS NOT RECORDED. %s", self.failure)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def _checked(self, state: State, owner: str) -> State:
        return checked_state(without(state, self._masks), owner, {k: t.shape for k, t in self.model.items()})

    def _warn_of_another_rule(self) -> None:
        """A strategy of the user's own shows what it does only by doing it. Momentum shows in round 2."""
        run = Run(self.path)
        try:
            check_aggregates(run, averaged_keys(run))
        except FedworthError as error:
            self.log.error("fedworth: VALUING WILL BE REFUSED, unless that tensor is a buffer. %s", error)


def _is_full_disk(error: FedworthError) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
