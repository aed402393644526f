"""Checking that the server really followed the recorded rule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedworth import progress
from fedworth.aggregation.mean import normalised, weighted_mean
from fedworth.aggregation.rounding import MemoryRange, Rounding, possible_steps
from fedworth.errors import FedworthError
from fedworth.run.reader import Run, Step
from fedworth.run.servers import FedAvg, Other, ServerRule
from fedworth.run.states import is_finite

_CHUNK = 2**20  # numbers compared at once
_WORTH_SIFTING = 2**12  # columns
_PASS = 2**24  # numbers whose server state is held at once


def check_aggregates(run: Run, keys: Sequence[str]) -> None:
    """Refuse the run unless, at `keys`, every aggregate is what `run.server` gives, up to rounding.

    What cannot be checked passes: the rule `other`, a round without the clients' models or under
    another rule, and the steps after such a round of a rule with a state, until its server restarts.
    """
    unchecked = set(unchecked_rounds(run))
    if len(unchecked) == len(run.rounds):
        return
    most_clients = max((len(round_.weights) for round_ in run.rounds), default=0)
    with progress.task("Checking aggregates", len(run.rounds) * len(keys)) as advance:
        for group in _passes(run, keys):
            checker = RuleChecker(run.server, most_clients)
            for step in run.steps(group):
                if step.round.number not in unchecked:
                    checker.check(step)
                advance(1)


def unchecked_rounds(run: Run) -> list[int]:
    """The rounds whose aggregate `check_aggregates` has to take on trust."""
    if isinstance(run.server, Other):
        return [round_.number for round_ in run.rounds]
    numbers, state_unknown = [], False
    for round_ in run.rounds:
        state_unknown &= not round_.fresh_server
        if not round_.has_models or round_.other_rule or (state_unknown and round_.weights):
            numbers.append(round_.number)
            state_unknown = run.server.has_memory
    return numbers


def averaged_keys(run: Run) -> list[str]:
    """The keys worth checking when there is no model to tell parameters from buffers.

    Servers treat counters and BatchNorm statistics in many ways, and no value depends on how.
    """
    initial = run.initial()
    return [key for key in run.changed_keys() if is_averaged(key, initial[key])]


def is_averaged(key: str, tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not key.endswith(("running_mean", "running_var"))


class RuleChecker:
    """Checks the steps of a run one by one, as they happen."""

    def __init__(self, rule: ServerRule, most_clients: int) -> None:
        self._rule = rule
        self._servers: dict[str, _Server] = defaultdict(lambda: _Server(rule, most_clients))

    def check(self, step: Step) -> None:
        if not self._servers[step.key].follows(step):
            raise _refusal(step, self._rule)


class _Server:
    """Follows one tensor through the rounds."""

    def __init__(self, rule: ServerRule, most_clients: int = 8) -> None:
        self._rule, self._width = rule, max(1, _CHUNK // (most_clients + 2))
        self._memory: dict[int, MemoryRange] = {}
        self._count = 0

    def follows(self, step: Step) -> bool:
        """Whether the rule can have led to `step.after`."""
        if step.round.fresh_server:
            self._memory, self._count = {}, 0
        sent, weights = step.sent or [step.before], list(step.round.weights.values()) or [1.0]
        shares = normalised(torch.tensor(weights, dtype=torch.float64))
        flat = [tensor.reshape(-1) for tensor in (step.before, step.after, *sent)]
        dtypes = {tensor.dtype for tensor in flat}
        in_mean, in_rule = Rounding.of(dtypes, len(sent)), Rounding.of(dtypes, 0)
        count = self._count + step.round.skipped
        self._count += bool(step.sent)

        for start in range(0, step.before.numel(), self._width):
            chunk = torch.stack([tensor[start : start + self._width] for tensor in flat])
            if self._rule.is_plain:
                chunk = _doubtful(chunk, shares, in_mean)
            chunk = chunk.double()
            before, after, models = chunk[0], chunk[1], chunk[2:]
            update, taken = shares @ models - before, after - before
            slack = in_mean.slack(shares @ models.abs_() + before.abs())
            low, high = update - slack, update + slack
            if step.sent and not self._rule.is_plain:
                (low, high), self._memory[start] = possible_steps(
                    self._rule, (low, high), self._memory.get(start), count, in_rule
                )
                slack = in_rule.slack(after.abs())
                low, high = low - slack, high + slack
            if not ((low <= taken) & (taken <= high)).all():
                return False
        return True


def _doubtful(chunk: Tensor, shares: Tensor, rounding: Rounding) -> Tensor:
    """The columns that need float64 to tell whether the second row is the mean of those below it.

    The slack has a part for the clients' numbers, which covers this function's own rounding, and a
    part for the first row. A column that misses by less than the second is surely within the two.
    """
    if chunk.dtype != torch.float32 or chunk.shape[1] < _WORTH_SIFTING:
        return chunk
    if ((shares > 0) & (shares < torch.finfo(chunk.dtype).tiny)).any() or not is_finite(chunk[0]):
        return chunk
    miss = (shares.float() @ chunk[2:] - chunk[1]).abs_()
    is_sure = miss.numpy() <= chunk[0].abs().mul_(0.99 * rounding.relative).numpy()
    return torch.from_numpy(chunk.numpy().compress(~is_sure, axis=1))


def _passes(run: Run, keys: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for key in keys:
        if size >= _PASS and not run.server.is_plain:
            yield group
            group, size = [], 0
        group.append(key)
        size += run.shapes[key].numel()
    yield group


def _refusal(step: Step, rule: ServerRule) -> FedworthError:
    if rule.is_plain:
        return FedworthError(
            f"This run is not FedAvg: in round {step.round.number}, the aggregate is not the "
            f"weighted mean of the clients' models at {step.key!r}. Likely cause: {_likely_cause(step)}."
        )
    return FedworthError(
        f"This run is not {rule}: in round {step.round.number}, the aggregate is not what that rule makes "
        f"of the clients' models at {step.key!r}. Likely cause: {_likely_departure(step, rule)}."
    )


def _likely_cause(step: Step) -> str:
    if not step.sent:
        return "the server changed the model in a round with no replies (momentum, or noise)"
    if torch.equal(step.after, step.before):
        return "the aggregate is the model from before the round, or the server does not average this tensor"
    if all(torch.equal(step.sent[0], tensor) for tensor in step.sent) and len(step.sent) > 1:
        return "all clients' models are identical, as when state dicts are kept without copying them"
    if _Server(FedAvg()).follows(_with(step, weights=dict.fromkeys(step.round.weights, 1.0))):
        return "the server weighted the clients equally, so record equal weights"
    if any(torch.equal(step.after, tensor) for tensor in step.sent):
        return (
            "the server averaged in place and overwrote one client's tensors, so record a copy made before "
            "averaging; or it picked one client's model, as a robust rule such as Krum does"
        )
    if _holds_a_multiple_of_the_aggregate(step):
        return (
            "the server added the models up in place and overwrote one client's tensors, so record a copy "
            "made before averaging"
        )

    before = _sample(step.before)
    mean = weighted_mean(map(_sample, step.sent), step.round.weights.values())
    taken, expected = _sample(step.after) - before, mean - before
    if (taken - mean).norm() <= 0.01 * taken.norm():
        return "the clients' updates were recorded in place of their models"
    factor = taken @ expected / (expected @ expected)
    if (taken - factor * expected).norm() <= 0.01 * abs(factor - 1) * expected.norm():
        return (
            f"the server's step is {factor:.3g} times the mean update (a server learning rate, or clipping)"
        )
    return (
        "server momentum or an adaptive optimiser (record it with `server=`), clipping, added noise, "
        "a robust rule, or weights other than those recorded"
    )


def _holds_a_multiple_of_the_aggregate(step: Step) -> bool:
    """As the first client's tensor does after `total = first; total += other; mean = total / n`."""
    after = _sample(step.after)
    factors = {float(len(step.sent)), sum(step.round.weights.values())} - {1.0}
    return any(
        (_sample(sent) / factor - after).norm() < 0.01 * after.norm()
        for sent in step.sent
        for factor in factors
    )


def _likely_departure(step: Step, rule: ServerRule) -> str:
    if not step.sent or _holds_a_multiple_of_the_aggregate(step):
        return _likely_cause(step)
    if _Server(FedAvg()).follows(step):
        return "the server took the plain weighted mean, so record it as FedAvg"
    if _Server(rule).follows(_with(step, skipped=0)):
        return "the server restarted and lost its state, so record this round with fresh_server=True"
    return (
        "other settings or weights than those recorded, a rate that follows a schedule, "
        "clipping or added noise"
    )


def _with(step: Step, **changes: Any) -> Step:
    return replace(step, round=replace(step.round, **changes))


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: 1 + tensor.numel() // 10_000].double()
