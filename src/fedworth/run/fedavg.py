"""Checking that the server really took the weighted mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedworth import progress
from fedworth.errors import FedworthError
from fedworth.run.reader import Run, Step

_CHUNK = 2**20  # numbers compared at once
# In half precision the worst-case bound for many clients would admit any aggregate.
_LOOSEST = 0.05


def check_fedavg(run: Run, keys: Sequence[str]) -> None:
    """Refuse the run unless every aggregate is its round's weighted mean at `keys`, up to rounding."""
    with progress.task("Checking aggregates", len(run.rounds) * len(keys)) as advance:
        for step in run.steps(keys):
            if not _is_mean(step, list(step.round.weights.values())):
                raise FedworthError(
                    f"This run is not FedAvg: in round {step.round.number}, the aggregate is not the "
                    f"weighted mean of the clients' models at {step.key!r}. "
                    f"Likely cause: {_likely_cause(step)}."
                )
            advance(1)


def averaged_keys(run: Run) -> list[str]:
    """The keys worth checking when there is no model to tell parameters from buffers.

    Servers treat counters and BatchNorm statistics in many ways, and no value depends on how.
    """
    initial = run.initial()
    return [
        key
        for key in run.changed_keys()
        if initial[key].is_floating_point() and not key.endswith(("running_mean", "running_var"))
    ]


def _is_mean(step: Step, weights: list[float]) -> bool:
    sent, weights = (step.sent, weights) if weights else ([step.before], [1.0])
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    # Even a float64 server may have computed its weights in float32.
    dtypes = {torch.float32, step.before.dtype, step.after.dtype, *(tensor.dtype for tensor in sent)}
    formats = [torch.finfo(dtype) for dtype in dtypes if dtype.is_floating_point]
    # Each addition can be off by half a unit in the last place, and so can the few other operations.
    roundings = len(sent) / 2 + 4
    relative = min(roundings * max(info.eps for info in formats), _LOOSEST)
    underflow = roundings * max(info.eps * info.tiny for info in formats)

    flat = [tensor.reshape(-1) for tensor in (step.before, step.after, *sent)]
    width = max(1, _CHUNK // len(flat))
    for start in range(0, step.before.numel(), width):
        chunk = torch.stack([tensor[start : start + width] for tensor in flat]).double()
        before, after, models = chunk[0], chunk[1], chunk[2:]
        error = (shares @ models - after).abs()
        scale = shares @ models.abs_() + before.abs()
        if not (error <= relative * scale + underflow).all():
            return False
    return True


def _likely_cause(step: Step) -> str:
    if not step.sent:
        return "the server changed the model in a round with no replies (momentum, or noise)"
    if torch.equal(step.after, step.before):
        return "the aggregate is the model from before the round, or the server does not average this tensor"
    if all(torch.equal(step.sent[0], tensor) for tensor in step.sent) and len(step.sent) > 1:
        return "all clients' models are identical, as when state dicts are kept without copying them"
    if _is_mean(step, [1.0] * len(step.sent)):
        return "the server weighted the clients equally, so record equal weights"
    if any(torch.equal(step.after, tensor) for tensor in step.sent):
        return "the server picked one client's model, as a robust rule such as Krum does"

    weights = torch.tensor(list(step.round.weights.values()), dtype=torch.float64)
    before = _sample(step.before)
    mean = weights / weights.sum() @ torch.stack([_sample(tensor) for tensor in step.sent])
    taken, expected = _sample(step.after) - before, mean - before
    if (taken - mean).norm() <= 0.01 * taken.norm():
        return "the clients' updates were recorded in place of their models"
    factor = taken @ expected / (expected @ expected)
    if (taken - factor * expected).norm() <= 0.01 * abs(factor - 1) * expected.norm():
        return (
            f"the server's step is {factor:.3g} times the mean update (a server learning rate, or clipping)"
        )
    return (
        "server momentum or an adaptive optimiser, clipping, added noise, a robust rule, "
        "or weights other than those recorded"
    )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[:: 1 + tensor.numel() // 10_000].double()
