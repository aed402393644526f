"""State dicts as users hand them over."""

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedworth.errors import FedworthError, refusing

State = dict[str, Tensor]
# Added by DataParallel, DistributedDataParallel and torch.compile.
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def as_tensor(data: Any) -> Tensor:
    """A CPU tensor that shares memory with `data` where it can."""
    if isinstance(data, Tensor):
        return data.detach().cpu()
    array = np.asarray(data)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"]))


@contextmanager
def full_precision() -> Iterator[None]:
    """Set the caller's autocast aside. It would round the scores, and cache stale weights."""
    with ExitStack() as stack:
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
    """For each of the `owner`'s keys, the known key that it means, whatever wrappers prefixed either."""
    unwrapped = {_WRAPPERS.sub("", key): key for key in known}
    matches = {}
    for key in keys:
        match = key if key in known else unwrapped.get(_WRAPPERS.sub("", key))
        if match is None:
            raise FedworthError(f"{owner} has the key {key!r}, which {other} lacks.")
        matches[key] = match
    if len(set(matches.values())) < len(matches):
        raise FedworthError(f"{owner} has the same key twice, under different prefixes.")
    return matches


def checked_state(given: object, owner: str, shapes: Mapping[str, torch.Size] | None = None) -> State:
    """`given` as finite tensors. With `shapes`, it must fit them, and takes their keys."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(key, str) for key in given):
        kind = "an empty one" if isinstance(given, Mapping) and not given else f"this {type(given).__name__}"
        raise FedworthError(f"{owner} must be a state dict of named tensors, not {kind}.")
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
