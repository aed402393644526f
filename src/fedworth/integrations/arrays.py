"""Models that come from other people's code, with or without names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fedworth.errors import FedworthError
from fedworth.run.states import State, as_tensor, is_finite

_PLACE = re.compile(r"(?:arr_)?([0-9]+)")  # what Flower and numpy.savez call arrays with no name


def named(arrays: Mapping[str, Any], keys: Sequence[str] | None, cure: str) -> State:
    """`arrays` as a state dict. If they are only numbered, they take the names `keys` in order."""
    places = {int(match[1]): key for key in arrays if (match := _PLACE.fullmatch(key))}
    if not arrays or sorted(places) != list(range(len(arrays))):
        return {key: _tensor(key, array) for key, array in arrays.items()}
    if keys is None:
        raise FedworthError(f"The model's arrays are numbered, not named. {cure}")
    if len(keys) != len(arrays):
        raise FedworthError(f"There are {len(arrays)} unnamed arrays, but {len(keys)} names. {cure}")
    return {key: _tensor(key, arrays[places[place]]) for place, key in enumerate(keys)}


def _tensor(key: str, array: Any) -> Tensor:
    try:
        return as_tensor(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"it holds a {type(array).__name__} at {key!r}, not a tensor of numbers.") from error


def masks(initial: State) -> set[str]:
    """Keys that are infinite before any training, such as attention masks. A run leaves them out."""
    return {key for key, tensor in initial.items() if not is_finite(tensor) and not tensor.isnan().any()}


def without(state: State, keys: set[str]) -> State:
    return {key: tensor for key, tensor in state.items() if key not in keys}


def plus(before: State, difference: State) -> State:
    """The model that a client's difference stands for. Half precision would round the update away."""
    model = {}
    for key, change in difference.items():
        if key in before and change.shape == before[key].shape:
            is_half = change.is_floating_point() and change.element_size() < 4
            change = before[key] + (change.float() if is_half else change)
        model[key] = change  # the recorder refuses a misfit by name
    return model
