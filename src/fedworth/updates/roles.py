"""Which of a run's tensors are parameters, buffers and the output layer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

from fedworth.clients import in_order
from fedworth.errors import FedworthError
from fedworth.run.states import State

# As PyTorch, Keras, Flax and Haiku name the statistics of BatchNorm.
_STATISTIC = re.compile(r"(running|moving)_(mean|var)|batch_stats|(mean|var)_ema")
_HEAD = re.compile(r"(^|[^a-z])(head|classifier|fc|out|output|logits|predictions|score)([^a-z]|$)")
_WEIGHT_OR_BIAS = re.compile(r"(^|(?<=[^a-z]))(weights?|kernel|coefs?|w|bias(es)?|intercepts?|b)(?=[^a-z]|$)")


@dataclass(frozen=True)
class TensorRoles:
    """Only tensors that training changed are listed, and tied weights only once."""

    parameters: list[str]
    buffers: list[str]  # statistics, which are averaged and not trained
    dtype: torch.dtype  # to compute in
    output_layer: Mapping[str, int] = field(default_factory=dict)  # key: its axis that runs over the outputs


def computing_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def matching(keys: Sequence[str], patterns: Sequence[str], option: str, among: str) -> list[str]:
    """The keys that are one of `patterns`, lie under it, or fit it with * as a wildcard."""
    found: set[str] = set()
    for pattern in patterns:
        forms = [pattern.replace("[", "[[]") + end for end in ("", ".*", "/*")]
        if (
            not (own := [key for key in keys if any(fnmatchcase(key, form) for form in forms)])
            and pattern != "*"
        ):
            listed = ", ".join(keys[:8]) + ", ..." * (len(keys) > 8)
            raise FedworthError(
                f"`{option}` names {pattern!r}, which is none of {among}: {listed or 'none'}."
            )
        found.update(own)
    return [key for key in keys if key in found]


def guess_buffers(initial: State) -> list[str]:
    """Statistics go by their names or, among arrays that are only numbered, by how BatchNorm starts."""
    keys = list(map(str, in_order(initial)))
    found = [key for key in keys if _STATISTIC.search(key)]
    if all(re.fullmatch(r"\D*\d+", key) for key in keys):
        for four in zip(keys, keys[1:], keys[2:], keys[3:], strict=False):
            scale, *_, variance = tensors = [initial[key] for key in four]
            # Four vectors in a row, of which the last is positive: gamma, beta, the mean and the variance.
            follows = keys[keys.index(four[-1]) + 1 :][:1]
            is_last = not follows or initial[follows[0]].shape != scale.shape
            if (
                all(t.ndim == 1 and t.shape == scale.shape for t in tensors)
                and is_last
                and variance.min() > 0
            ):
                found += four[2:]
    return found


def guess_output_layer(shapes: Mapping[str, torch.Size], outputs: int | None) -> dict[str, int]:
    """The weights whose outputs no other layer takes in, with their bias. Empty if that is unclear."""
    keys = list(map(str, in_order(shapes)))
    layers = []
    for key in (key for key in keys if len(shapes[key]) > 1):
        after = keys[keys.index(key) + 1 :][:1] if re.fullmatch(r"\D*\d+", key) else []
        siblings = [
            k for k in keys if _WEIGHT_OR_BIAS.sub("", k.lower()) == _WEIGHT_OR_BIAS.sub("", key.lower())
        ]
        for bias in (k for k in [*siblings, *after] if len(shapes[k]) == 1):
            if layer := _axes(shapes, [key, bias], shapes[bias][0]):
                layers.append(layer)
                break

    def width(layer: dict[str, int]) -> int:
        return next(shapes[key][axis] for key, axis in layer.items())

    def taken_in(layer: dict[str, int]) -> int:
        key, axis = next(iter(layer.items()))
        return shapes[key][1 if axis == 0 else -2]

    if outputs is None:
        last = [
            one
            for one in layers
            if all(width(one) != taken_in(other) for other in layers if other is not one)
        ]
    else:
        last = [layer for layer in layers if width(layer) == outputs]
    named = [layer for layer in last if _HEAD.search(next(iter(layer)).lower())]
    last = last if len(last) == 1 else named or last
    # Of layers that differ only in their number, the last is the last.
    return last[-1] if len({re.sub(r"_?\d+", "", next(iter(layer))) for layer in last}) == 1 else {}


def stated_output_layer(
    shapes: Mapping[str, torch.Size], patterns: Sequence[str], outputs: int | None
) -> dict[str, int]:
    keys = matching(list(shapes), patterns, "output_layer", "the parameters that training changed")
    widths = [shapes[key][0] for key in keys if len(shapes[key]) == 1] + [outputs] * bool(outputs)
    layer = _axes(shapes, keys, (widths and widths[0]) or min(shapes[keys[0]], default=0)) if keys else {}
    if keys and not layer:
        listed = ", ".join(f"{key} {list(shapes[key])}" for key in keys)
        raise FedworthError(f"`output_layer` must name one layer's weights and bias, not {listed}.")
    return layer


def _axes(shapes: Mapping[str, torch.Size], keys: list[str], outputs: int) -> dict[str, int]:
    """PyTorch and scikit-learn put the outputs first, and Keras and Flax last."""
    layer = {}
    for key in keys:
        axes = [axis for axis in (0, -1) if shapes[key] and shapes[key][axis] == outputs]
        if not axes:
            return {}
        layer[key] = axes[-1 if "kernel" in key and len(shapes[key]) > 1 else 0]
    return layer
