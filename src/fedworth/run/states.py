"""State dicts as users hand them over."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedworth.errors import FedworthError, refusing
from fedworth.run.arithmetic import float32_arithmetic
from fedworth.run.key_names import by_name, by_prefix
from fedworth.text import checked_text

State = dict[str, Tensor]


def as_tensor(data: Any) -> Tensor:
    """A CPU tensor that shares memory with `data` where it can."""
    if isinstance(data, Tensor):
        return data.detach().cpu()
    array = np.asarray(data)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"]))


@contextmanager
def full_precision() -> Iterator[None]:
    """Set the caller's autocast aside, which would round the scores and cache stale weights. TF32 too."""
    with ExitStack() as stack:
        stack.enter_context(float32_arithmetic())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # A sum is quicker, and is finite only if every number is. But it may overflow.
    return math.isfinite(tensor.sum().item()) or all(extreme.isfinite() for extreme in tensor.aminmax())


def first_difference(model: State, aggregate: State) -> str | None:
    """A key at which `model` is not `aggregate` rounded to its own dtype. Counters do not count."""
    for key, tensor in model.items():
        if tensor.is_floating_point() and not torch.equal(tensor, aggregate[key].to(tensor.dtype)):
            return key
    return None


def digest(things: Iterable[object]) -> str:
    """One SHA-256 of tensors, by their contents, and of anything else, by its repr."""
    hasher = hashlib.sha256()
    for thing in things:
        if isinstance(thing, Tensor):
            hasher.update(thing.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            thing = thing.dtype, tuple(thing.shape)
        hasher.update(f"{thing!r}\n".encode())
    return hasher.hexdigest()


def match_keys(keys: Iterable[str], known: Collection[str], owner: str, other: str) -> dict[str, str]:
    """For each key, the known one that names the same tensor, however either side was wrapped or saved.

    Args:
        keys: They may be only some of the model's, as an adapter's are.
        known: All that they may mean.
        owner: Who has `keys`, to open a refusal. A key with no match is refused, and so is one with several.
        other: Who has `known`.

    Returns:
        Each of `keys` with its match.

    >>> match_keys(["model.q.lora_A.weight"], ["q.weight", "q.lora_A.default.weight"], "The run", "the model")
    {'model.q.lora_A.weight': 'q.lora_A.default.weight'}
    """
    keys = list(keys)
    matches = by_name(keys, known)
    if not all(matches.values()):
        matches = by_prefix(keys, known) or matches
    for key, found in matches.items():
        if not found:
            raise _unmatched(key, keys, known, owner, other)
        if len(found) > 1:
            raise FedworthError(
                f"{owner} has the key {key!r}, which may be {found[0]!r} or {found[1]!r} in {other}. "
                "Give the keys their full names, with the same prefix on both sides."
            )
    # With bias="all", PEFT saves the head's bias a second time under this name.
    distinct = [found[0] for key, found in matches.items() if not key.endswith("modules_to_save.bias")]
    if len(set(distinct)) < len(distinct):
        raise FedworthError(f"{owner} has the same key twice, under different prefixes.")
    return {key: found[0] for key, found in matches.items()}


def _unmatched(key: str, keys: list[str], known: Collection[str], owner: str, other: str) -> FedworthError:
    """Where a wrapper has tensors of its own, name one of those and not one that it only renamed."""
    prefix = Counter(name.partition(".")[0] for name in keys).most_common(1)[0][0] + "."
    inside = [name for name in keys if name.startswith(prefix)]
    if inside and not any(by_name(inside, known).values()) and by_prefix(inside, known):
        key = next(name for name in keys if not name.startswith(prefix))
        return FedworthError(
            f"{owner} has the key {key!r}, which {other} lacks. Only those with the prefix {prefix!r} fit, "
            "so use the wrapper that holds them all."
        )
    return FedworthError(f"{owner} has the key {key!r}, which {other} lacks.")


def holds_numbers(key: str, entry: object) -> bool:
    """False for what a state dict may hold besides tensors: a module's extra state, a version, settings."""
    if isinstance(entry, Tensor | np.ndarray):
        return True
    if key.endswith("_extra_state"):
        return False
    if isinstance(entry, Mapping):  # a model inside a checkpoint is no setting, and is refused
        return any(isinstance(part, Tensor | np.ndarray) for part in entry.values())
    if isinstance(entry, list | tuple):
        return bool(entry) and holds_numbers(key, entry[0])
    return isinstance(entry, Number | np.bool_) or (
        hasattr(entry, "__array__") and not isinstance(entry, str)
    )


def checked_state(given: object, owner: str, shapes: Mapping[str, torch.Size] | None = None) -> State:
    """`given` as finite tensors. With `shapes`, it must fit them, and takes their keys."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
        kind = "an empty one" if isinstance(given, Mapping) and not given else f"this {type(given).__name__}"
        raise FedworthError(f"{owner} must be a state dict of named tensors, not {kind}.")
    others = by_name([key for key, entry in given.items() if not holds_numbers(key, entry)], shapes or ())
    for key, found in others.items():
        # Left out, it would pass for a tensor that training did not change.
        if (found and not key.endswith("_extra_state")) or len(others) == len(given):
            raise FedworthError(
                f"{owner} holds no tensor of numbers at {key!r}, but a {type(given[key]).__name__}."
            )
    given = {checked_text(f"{owner} has a key that", key): given[key] for key in given if key not in others}
    names = match_keys(given, shapes or given, owner, "the initial model")
    state = {}
    for key, data in given.items():
        with refusing(f"{owner} holds no tensor of numbers at {key!r}", TypeError, ValueError, RuntimeError):
            tensor = as_tensor(data)
            if tensor.is_complex() or tensor.is_quantized or tensor.layout != torch.strided:
                raise TypeError("complex, quantised and sparse tensors are not supported")
            finite = is_finite(tensor)
        if shapes and tensor.shape != shapes[names[key]]:
            raise FedworthError(
                f"{owner} has the shape {list(tensor.shape)} at {key!r}, "
                f"where the initial model has {list(shapes[names[key]])}."
            )
        if not finite:
            raise FedworthError(
                f"{owner} has non-finite numbers (NaN or infinity) at {key!r}. "
                "If that is a constant, such as a mask, leave it out; otherwise training diverged."
            )
        state[names[key]] = tensor
    return state
