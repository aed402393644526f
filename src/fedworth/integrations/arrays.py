"""Models that come from other people's code, with or without names."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fedworth.errors import FedworthError
from fedworth.run.states import State, as_tensor, holds_numbers, is_finite

_PLACE = re.compile(r"(?:arr_)?([0-9]+)")  # what Flower and numpy.savez call arrays with no name
_COUNTER = "num_batches_tracked"
_STATISTICS = ("running_mean", "running_var", _COUNTER)


def named(arrays: Mapping[str, Any], keys: Sequence[str] | nn.Module | None, cure: str) -> State:
    """`arrays` as a state dict. If they are only numbered, they take the names in `keys`, in order."""
    places = {int(match[1]): key for key in arrays if (match := _PLACE.fullmatch(key))}
    if not arrays or sorted(places) != list(range(len(arrays))):
        return {key: _tensor(key, array) for key, array in arrays.items()}
    if keys is None:
        raise FedworthError(f"The model's arrays are numbered, not named. {cure}")
    tensors = [_tensor(places[place], arrays[places[place]]) for place in range(len(arrays))]
    orders = _orders(keys)
    fitting = [order for order in dict.fromkeys(orders.values()) if len(order) == len(tensors)]
    if isinstance(keys, nn.Module) and len(fitting) > 1:
        own, shapes = keys.state_dict(), [tensor.shape for tensor in tensors]
        fitting = [order for order in fitting if [own[key].shape for key in order] == shapes] or fitting
    if len(fitting) != 1:
        counts = ", ".join(f"{len(order)} {what}" for what, order in orders.items())
        raise FedworthError(
            f"There are {len(arrays)} unnamed arrays, and the model has {counts}. The arrays must be "
            "exactly one of these sets, or be saved with their names."
        )
    return dict(zip(fitting[0], tensors, strict=True))


def _orders(keys: Sequence[str] | nn.Module) -> dict[str, tuple[str, ...]]:
    """What people list when they save a model's arrays without names."""
    if isinstance(keys, nn.Module):
        parameters = dict(keys.named_parameters())
        names = [key for key, entry in keys.state_dict().items() if holds_numbers(key, entry)]
        subsets: dict[str, Iterable[str]] = {
            "parameters": parameters,
            "trainable ones": (key for key, parameter in parameters.items() if parameter.requires_grad),
        }
    else:
        names = list(keys)
        subsets = {"without BatchNorm's buffers": (key for key in names if not key.endswith(_STATISTICS))}
    uncounted = (key for key in names if not key.endswith(_COUNTER))
    orders = {"names": names, "without counters": uncounted, **subsets}
    return {what: tuple(order) for what, order in orders.items()}


def _tensor(key: str, array: Any) -> Tensor:
    try:
        return as_tensor(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"it holds a {type(array).__name__} at {key!r}, not a tensor of numbers.") from error


def masks(initial: State) -> set[str]:
    """Keys that are infinite before any training, such as attention masks. A run leaves them out."""
    return {key for key, tensor in initial.items() if not is_finite(tensor) and not tensor.isnan().any()}


def without(state: State, keys: Container[str]) -> State:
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
