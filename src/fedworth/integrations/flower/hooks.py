"""Wrapping the methods of a strategy that see the models."""

import inspect
import operator
import time
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedworth.errors import FedworthError, refusing
from fedworth.integrations.flower.apis import Api, LegacyApi, MessageApi, Reply
from fedworth.integrations.flower.caller import running_loop
from fedworth.integrations.flower.names import Names
from fedworth.integrations.flower.notes import Notes, write_masks
from fedworth.integrations.flower.rules import is_legacy, layers, obstacles_in, setting
from fedworth.integrations.flower.solo import SoloRuns, rehearsal
from fedworth.integrations.live import SECRET, LiveRecording, NoReplay
from fedworth.run import Run
from fedworth.run.servers import FedAdam, ServerRule

_SECURE = NoReplay("SecAgg+", SECRET)


@dataclass(frozen=True)
class SoloTerms:
    rule: ServerRule  # inside any wrapper
    rounds: int | None
    reveal_solo_models: bool


class _Hook:
    """Stands in for a method. A copy or a pickle of the strategy has the method back, and records nothing."""

    def __init__(self, hook: Callable[..., Any], method: Any) -> None:
        self.hook = hook
        self.method: Callable[..., Any] = method.method if isinstance(method, _Hook) else method

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        bound = inspect.signature(self.method, annotation_format=Format.FORWARDREF).bind(*arguments, **named)
        # Where the method takes **kwargs, the order of the call is all there is to go by.
        return self.hook(self.method, *bound.args, *bound.kwargs.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.method,), 0)


class Hooks:
    def __init__(
        self, strategy: Any, recording: LiveRecording, keys: list[str] | None, terms: SoloTerms
    ) -> None:
        self.strategy, self.recording, self.terms = strategy, recording, terms
        self.notes = Notes.read(recording.path)
        self.notes.legacy = is_legacy(strategy)
        for name in ("arrayrecord_key", "configrecord_key", "weighted_by_key"):
            setattr(self.notes, name, setting(strategy, name, getattr(self.notes, name)))
        self.api: Api = (LegacyApi if self.notes.legacy else MessageApi)(self.notes, keys)
        self.names = Names(self.notes, recording.log)
        self.solos: SoloRuns | None = None
        self.is_secure = False
        self.verb = "fit" if self.notes.legacy else "train"
        # They are replaced on the object itself, so that a subclass's own loop passes through them too.
        hooks: dict[str, Callable[..., Any]] = {
            f"configure_{self.verb}": self.configure_training,
            f"aggregate_{self.verb}": self.aggregate,
            "configure_evaluate": self.configure_evaluation,
        }
        for name, hook in hooks.items():
            setattr(strategy, name, _Hook(hook, getattr(strategy, name)))

    def configure_training(self, configure: Any, server_round: int, *arguments: Any) -> list[Any]:
        recording, model, link = self.recording, arguments[0], arguments[-1]
        is_first = not recording.begun
        if is_first:
            self._begin(arguments)
        else:
            self._guarded(lambda: recording.check_sent(self.api.state(model)))
        self._train_newcomers(link, server_round - 1)
        orders = list(configure(server_round, *arguments))
        if self.solos:
            self._guarded(partial(self.solos.take_recipe, orders))
        self._before_sending(orders, link, server_round - 1)
        if is_first and self.solos and orders and not recording.failure:
            self._check_can_be_valued(self.solos.errors)
        return orders

    def configure_evaluation(self, configure: Any, server_round: int, *arguments: Any) -> list[Any]:
        orders = list(configure(server_round, *arguments))
        if orders and self.recording.begun:
            self._guarded(partial(self._note_config, orders[0]))
            self._before_sending(orders, arguments[-1], server_round)
        return orders

    def aggregate(self, aggregate: Any, server_round: int, results: Any, *rest: Any) -> Any:
        recording, results = self.recording, list(results)
        recording.remind()
        # Read first: a strategy may rewrite the replies in place.
        read = self._guarded(partial(self._read, server_round, results))
        self.api.tidy(results)
        outcome = aggregate(server_round, results, *rest)
        self._guarded(lambda: self._add_round(server_round, read, outcome[0]))
        return outcome

    def _guarded(self, step: Callable[[], Any]) -> Any:
        if not self.recording.failure:
            with self.recording.guarded():
                return step()
        return None

    def _begin(self, arguments: tuple[Any, ...]) -> None:
        """Nothing has been trained yet, so a mistake is raised."""
        recording, loop, ours = self.recording, running_loop(), set(map(id, layers(self.strategy)))
        for owner in loop.owners:
            if ours < set(map(id, layers(owner))) and (found := obstacles_in(owner, inner=False)):
                raise FedworthError(
                    f"{found[0].name} wraps the recorded strategy, and changes the model unseen. "
                    f"Record the outermost one: record({found[0].name}(strategy, ...), ...)."
                )
        if loop.is_secure:
            _SECURE.check(recording.solo, self.terms.reveal_solo_models)
        self.is_secure, rounds = loop.is_secure, self.terms.rounds or loop.rounds
        if recording.solo and rounds is None:
            raise FedworthError("Solo runs last as long as the federation. Pass its num_rounds to record.")
        with refusing("Cannot record this model", TypeError, ValueError):
            self.notes.keys = self.api.wire_keys(arguments[0])
            recording.begin(self.api.state(arguments[0]))
        self._guarded(partial(write_masks, recording.path, recording.masks))
        if recording.solo and rounds and not recording.failure:
            self.solos = SoloRuns(self.api, recording, self.names, self.terms.rule, rounds, loop.timeout)
            self.solos.rehearse(partial(rehearsal, self.strategy, f"configure_{self.verb}", arguments))

    def _train_newcomers(self, link: Any, rounds_done: int) -> None:
        def step() -> None:
            if (grid := self.api.grid(link)) is not None:
                self.names.learn(grid)
            if self.solos:
                self.solos.train_newcomers(link, self.solos.rounds - rounds_done)

        self._guarded(step)

    def _before_sending(self, orders: list[Any], link: Any, rounds_done: int) -> None:
        """A node may have come while the strategy waited or sampled."""
        self._train_newcomers(link, rounds_done)

        def step() -> None:
            if self.solos:
                self.api.renew(orders, time.time())
                if rounds_done or self.recording.joined:  # the initial model is no secret
                    self.recording.joined.update(map(self.names.last, self.api.recipes(orders)))
            self.notes.write(self.recording.path)

        self._guarded(step)

    def _note_config(self, order: Any) -> None:
        config = self.api.config(*self.api.recipes([order]).values())
        self.notes.evaluate_config = {
            key: entry
            for key, entry in config.items()
            if not any(isinstance(part, bytes) for part in (entry if isinstance(entry, list) else [entry]))
        }

    def _check_can_be_valued(self, errors: list[Exception]) -> None:
        run = Run(self.recording.path)
        if run.solos or run.rounds:
            return
        # Replies that cannot be read now could not be read in a round either.
        unreadable = [error for error in errors if isinstance(error, FedworthError)]
        if unreadable or self.is_secure or run.why_not_replayable:
            self.recording.close()
            cause = str(next(iter(unreadable + errors), "none was asked")).rstrip(".")
            cure = "Each ClientApp needs allow_solo(secaggplus_mod) in place of secaggplus_mod. "
            raise FedworthError(
                f"This federation could not be valued, since no client gave a solo model: {cause}. "
                f"{cure * self.is_secure}To start again in this folder, pass resume=True."
            )

    def _is_fresh(self, server_round: int) -> bool:
        """A restarted strategy has no momentum, unless the user restored it."""
        if self.notes.legacy and server_round == 1 and self.recording.server.name == "fedavgm":
            return True
        restored = setting(self.strategy, "m_t") or setting(self.strategy, "momentum_vector")
        return not self.recording.added and not restored

    def _read(self, server_round: int, results: list[Any]) -> tuple[list[Reply], bool]:
        if not self.recording.begun:
            raise FedworthError("The strategy aggregated a round that it had not configured.")
        if not self.is_secure and self.api.is_masked(results):  # in a workflow of the user's own
            _SECURE.check(self.recording.solo, self.terms.reveal_solo_models)
            self.is_secure = True
        return self.api.replies(results), self._is_fresh(server_round)

    def _add_round(self, server_round: int, read: tuple[list[Reply], bool], model: Any) -> None:
        recording, (replies, is_fresh) = self.recording, read
        replies = [] if model is None else replies
        declared = {reply.node: reply.declared for reply in replies}
        if len(declared) < len(replies):
            raise FedworthError("A node replied twice in one round.")
        names = self.names.of(declared, recording.proven, recording.joined)
        self.notes.write(recording.path)
        counts_rounds = isinstance(recording.server, FedAdam) and recording.server.correction == "flower"
        recording.add_round(
            None if self.is_secure else {names[reply.node][0]: reply.model for reply in replies},
            {names[reply.node][0]: reply.weight for reply in replies},
            None if model is None else self.api.state(model),
            [name for name, is_proven in names.values() if is_proven],
            is_fresh,
            server_round - 1 if counts_rounds else None,
        )
