"""Having the clients of a live federation train alone, whatever framework carries the models."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from fedworth.aggregation.check import is_averaged
from fedworth.errors import FedworthError
from fedworth.integrations.live import LiveRecording
from fedworth.run import Run
from fedworth.run.servers import Memory, Other, ServerRule
from fedworth.run.states import State

# One round: (its number from 1, each client's model) -> each one's model after its local training.
# A client that failed is left out, or has the reason in place of a model.
Train = Callable[[int, dict[str, State]], Mapping[str, State | Exception]]


@dataclass
class _Alone:
    """A federation of one."""

    model: State
    rounds: int = 0
    stored: int = 0  # the rounds of its last checkpoint
    steps: int = 0  # of its server, which a restart resets
    failed: bool = False  # in its last try
    memory: dict[str, Memory] = field(default_factory=dict)

    def take(self, sent: State, rule: ServerRule) -> None:
        model = self.model | {key: tensor.clone() for key, tensor in sent.items()}
        if not rule.is_plain and not isinstance(rule, Other):  # the median of one model is that model
            for key, before in self.model.items():
                if is_averaged(key, before):
                    wide = before.float() if before.element_size() < 4 else before
                    update = model[key].to(wide) - wide
                    step, self.memory[key] = rule.step(update, self.memory.get(key), self.steps)
                    model[key] = (wide + step).to(before.dtype)
        self.model, self.rounds, self.steps, self.failed = model, self.rounds + 1, self.steps + 1, False


def train_alone(
    recording: LiveRecording,
    clients: Iterable[str],
    rounds: int,
    train: Train,
    rule: ServerRule | None = None,
) -> None:
    """Record a solo run of `rounds` for each of `clients` that has not yet seen a global model.

    All train side by side, from the initial model or their last checkpoint. Checkpoints are kept after
    1, 2, 4, ... rounds and the last. A client that fails is asked once more, and then keeps what it has.
    `rule` takes each one's step, if that is not the recording's: the FedAdam inside a privacy wrapper.
    """
    clients = [client for client in clients if client not in recording.joined]
    if recording.failure or not clients:
        return
    with recording.guarded():
        run = Run(recording.path)
        training = {client: _resumed(run, client) for client in clients}
        while training := {client: alone for client, alone in training.items() if alone.rounds < rounds}:
            done = min(alone.rounds for alone in training.values())
            due = {client: alone for client, alone in training.items() if alone.rounds == done}
            recording.log.info("fedworth: solo round %d of %d for %s", done + 1, rounds, ", ".join(due))
            replies = train(done + 1, {client: a.model | recording.masks for client, a in due.items()})
            for client, alone in due.items():
                try:
                    alone.take(_model_in(replies.get(client), recording), rule or recording.server)
                except FedworthError as error:
                    if alone.failed:
                        del training[client]
                        recording.log.error(
                            "fedworth: THE SOLO RUN OF %r ENDS after %d of %d rounds. Training goes on. %s",
                            *(client, alone.rounds, rounds, error),
                        )
                    alone.failed = True
                is_due = client not in training or alone.rounds == rounds or alone.rounds.bit_count() == 1
                if is_due and alone.rounds > alone.stored:
                    recording.add_solo(client, alone.model, alone.rounds)
                    alone.stored = alone.rounds


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """The federation must sample the same clients, and draw the same noise, as without solo runs."""
    plain, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(numpy)


def _resumed(run: Run, client: str) -> _Alone:
    if client not in run.solos:
        return _Alone(run.initial())
    rounds = run.solos[client][-1].rounds
    return _Alone(run.solo_checkpoint(client, rounds), rounds, stored=rounds)


def _model_in(reply: State | Exception | None, recording: LiveRecording) -> State:
    if reply is None or isinstance(reply, Exception):
        raise FedworthError(f"It gave no model: {reply or 'no reply'}")
    return recording.checked(reply, "Its model")
