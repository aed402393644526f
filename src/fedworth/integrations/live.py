"""Recording inside someone else's training loop, which must go on whatever happens here."""

import errno
import logging
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedworth.aggregation.check import RuleChecker, is_averaged
from fedworth.errors import FedworthError, refusing
from fedworth.files import PathLike
from fedworth.integrations.arrays import masks, without
from fedworth.policy import PolicyChoice
from fedworth.run import Recorder, Run
from fedworth.run.manifest import INCOMPLETE
from fedworth.run.reader import Round, Step
from fedworth.run.servers import Other, ServerRule, as_rule
from fedworth.run.states import State, checked_state, first_difference
from fedworth.run.validation import check_folder, checked_terms, checked_weights

ROBUST = "a robust rule keeps or drops updates by comparing them, so it is no weighted mean"
NOISY = "clipping and noise put things into the aggregate that no client sent"
SECRET = "secure aggregation hides the clients' models from the server"
RELAY = "clients train one after another or among themselves, so the server takes no mean"
_REVEALS = "A solo run shows the server a client's own model, with no noise from the server, and stores it."

_open: weakref.WeakValueDictionary[Path, LiveRecording] = weakref.WeakValueDictionary()


def unsupported(name: str, reason: str) -> FedworthError:
    """For what solo runs cannot mend either."""
    return FedworthError(
        f"A federation that uses {name} cannot be recorded: {reason}. "
        "Train each member alone, and value their predictions with fedworth.value_predictions."
    )


@dataclass(frozen=True)
class NoReplay:
    """A part of a federation, such as "FedMedian", that leaves only solo runs to value it by."""

    name: str
    reason: str

    def check(self, solo: bool, reveal_solo_models: bool) -> None:
        is_private = self.reason in (NOISY, SECRET)
        if not solo:
            raise FedworthError(
                f"A federation that uses {self.name} cannot be replayed: {self.reason}. Pass solo=True"
                f"{' and reveal_solo_models=True' * is_private} to value it from what each client "
                "reaches alone." + f" {_REVEALS}" * is_private
            )
        if is_private and reveal_solo_models is not True:
            raise FedworthError(
                f"{self.name} is there to hide what each client has learnt. {_REVEALS} "
                "If the members agree to that, pass reveal_solo_models=True."
            )


def rule_to_record(
    rule: ServerRule,
    obstacles: Iterable[NoReplay],
    server: ServerRule | str | None,
    solo: bool,
    reveal_solo_models: bool,
) -> ServerRule:
    """`rule` and `obstacles` were found in the federation, and the rest is what the user asked for."""
    rule, obstacles = as_rule(server or rule), list(obstacles)
    if isinstance(rule, Other):
        obstacles.append(NoReplay('server="other"', "fedworth does not know that rule"))
    for obstacle in obstacles:
        obstacle.check(solo, reveal_solo_models)
    return Other() if obstacles else rule


class LiveRecording:
    """A recorder whose failures are logged, and mark the run as incomplete.

    Only a mistake in the setup is raised, and only before the first round has been trained.
    `solo` says that there will be solo runs, so that a run which departs from `server` keeps a value.
    """

    def __init__(
        self,
        path: PathLike,
        server: ServerRule,
        resume: bool,
        policy: PolicyChoice,
        log: logging.Logger,
        *,
        solo: bool = False,
        columns: Iterable[Any] | None = None,
        classes: Iterable[Any] | None = None,
    ) -> None:
        self.path, self.server, self.log = Path(path).expanduser().absolute(), server, log
        self.solo, self._resume = solo, resume
        self._terms = checked_terms(server, policy, columns, classes)
        with refusing(f"Cannot record in {self.path}", OSError):
            check_folder(self.path, resume)
        self.model: State = {}  # the global model
        self.masks: State = {}  # what clients need besides, and the run leaves out
        self.proven: set[object] = set()  # everyone who was ever authenticated
        self.joined: set[object] = set()  # everyone who has seen a global model
        self.failure: str | None = None
        self.added = 0  # rounds, by this process
        self._recorder: Recorder | None = None
        self._steps = 0  # since the server was last fresh
        self._checker: RuleChecker | None = None
        self._off_rule = False  # since some round, the rule cannot be followed

    @property
    def begun(self) -> bool:
        return self._recorder is not None or self.failure is not None

    def begin(self, initial: State) -> None:
        self.masks = {key: initial[key].clone() for key in masks(initial)}
        initial = without(initial, self.masks)
        # Flower never says that training is over, so this process's last strategy may still hold the run.
        if self._resume and (earlier := _open.get(self.path)):
            earlier.close()
        try:
            self._recorder = Recorder(
                self.path,
                initial,
                resume=self._resume,
                server=self.server,
                policy=self._terms.policy,
                columns=self._terms.columns,
                classes=self._terms.classes,
            )
        except FedworthError as error:
            # A server that restarts after its recording failed is ahead of the run, through no mistake.
            if not _is_full_disk(error) and not (self.path / INCOMPLETE).exists():
                raise
            self.fail(str(error))
            return
        _open[self.path] = self
        weakref.finalize(self, self._recorder.close)
        self._recorder.expect_no_close()
        with self.guarded():
            run = Run(self.path)
            self._catch_up(run)
            self.log.info("fedworth: recording in %s, from round %d", self.path, len(run.rounds) + 1)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn whatever goes wrong in the block into the end of the recording."""
        try:
            yield
        except Exception as error:
            self.fail(str(error) if isinstance(error, FedworthError) else repr(error))

    def check_sent(self, sent: State) -> None:
        """Updates mean nothing unless the clients began from the last recorded aggregate."""
        if key := first_difference(self.checked(sent, "The model sent to the clients"), self.model):
            raise FedworthError(
                f"The model sent to the clients differs from the last aggregate at {key!r}. "
                "Something changed it outside the recorded strategy, as a wrapper that adds noise does."
            )

    def add_round(
        self,
        models: Mapping[str, State] | None,
        weights: Mapping[str, float],
        aggregate: State | None,
        authenticated: Collection[str],
        fresh_server: bool,
        count: int | None = None,
    ) -> None:
        """`models` is None if the server never saw them, and `aggregate` if the model stayed.

        `count` is the server's own, if it is not its steps.
        """
        if self._recorder is None or self.failure:
            return
        number, steps = self._recorder.rounds + 1, 0 if fresh_server else self._steps
        skipped = 0 if count is None else count - steps
        aggregate = self.model if aggregate is None else without(aggregate, self.masks)
        models = models and {client: without(model, self.masks) for client, model in models.items()}
        if models is None:
            self._off_rule = True
        elif self._checker and not self._off_rule and (self.solo or number <= 2):  # momentum shows in round 2
            counted = checked_weights(models, weights, number)
            round_ = Round(number, counted, fresh_server=fresh_server or number == 1, skipped=skipped)
            self._check_rule(self._checker, round_, models, aggregate)
        self._recorder.add_round(
            models,
            weights,
            aggregate,
            authenticated=authenticated,
            fresh_server=fresh_server,
            skipped=skipped,
            other_rule=self._off_rule and self.solo and models is not None and self._checker is not None,
        )
        self.model |= {key: t.clone() for key, t in self.checked(aggregate, "The aggregate").items()}
        self._steps, self.added = steps + bool(weights), self.added + 1
        self.proven |= set(authenticated)
        self.joined |= set(weights)

    def add_solo(self, client: str, model: State, rounds: int) -> None:
        if self._recorder and not self.failure:
            self._recorder.add_solo(client, without(model, self.masks), rounds=rounds)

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

    def checked(self, state: State, owner: str) -> State:
        return checked_state(without(state, self.masks), owner, {k: t.shape for k, t in self.model.items()})

    def _catch_up(self, run: Run) -> None:
        """Take up what a resumed run holds."""
        self.model, self.joined = run.latest(), set(run.clients)
        for round_ in run.rounds:
            self._steps = self._steps * (not round_.fresh_server) + bool(round_.weights)
            self.proven |= round_.authenticated or set()
        if isinstance(self.server, Other):
            return
        self._checker, self._off_rule = RuleChecker(self.server, 16), bool(run.why_not_replayable)
        if self.server.has_memory and not self._off_rule and (self.solo or len(run.rounds) < 2):
            self._follow(self._checker, run.steps([k for k, t in self.model.items() if is_averaged(k, t)]))

    def _check_rule(
        self, checker: RuleChecker, round_: Round, models: Mapping[Any, State], aggregate: State
    ) -> None:
        """A strategy of the user's own shows what it does only by doing it."""
        place = f"In round {round_.number},"
        sent = [self.checked(models[client], f"{place} client {client!r}") for client in round_.weights]
        after = self.checked(aggregate, f"{place} the aggregate")
        steps = (
            Step(round_, key, before, [model.get(key, before) for model in sent], after.get(key, before))
            for key, before in self.model.items()
            if is_averaged(key, before)
        )
        self._follow(checker, steps)

    def _follow(self, checker: RuleChecker, steps: Iterable[Step]) -> None:
        try:
            for step in steps:
                checker.check(step)
        except FedworthError as error:
            self._off_rule = True
            if self.solo:
                self.log.warning("fedworth: this run will be valued from its solo runs alone. %s", error)
            else:
                self.log.error(
                    "fedworth: VALUING WILL BE REFUSED, unless that tensor is a buffer. %s "
                    "With solo=True, any rule can be valued.",
                    error,
                )


def _is_full_disk(error: FedworthError) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
