"""Calling a module with a batch, and finding the outputs in what it returns."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Inputs


def call(module: nn.Module, inputs: Inputs) -> Any:
    """Named inputs go by name where `forward` has those names."""
    if not inputs.named:
        try:
            return module(*inputs.positional)
        except (TypeError, ValueError) as error:
            if len(inputs.positional) == 1:
                raise
            try:
                return module(inputs.positional)  # it wants them as one argument
            except Exception:
                raise error from None
    parameters = inspect.signature(module.forward, annotation_format=Format.FORWARDREF).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return module(**inputs.named)
    if known := {name: tensor for name, tensor in inputs.named.items() if name in parameters}:
        return module(**known)
    try:
        return module(dict(inputs.named))
    except AttributeError, TypeError:
        if len(inputs.named) > 1:
            raise
    return module(*inputs.named.values())  # it wants the one tensor, not the dict


def returned_tensors(returned: Any) -> dict[str, Tensor]:
    """By key, field or position. A plain tensor is at position 0."""
    if isinstance(returned, Tensor):
        return {"0": returned}
    if isinstance(returned, tuple | list):
        names = getattr(returned, "_fields", range(len(returned)))
        parts: Mapping[Any, Any] = dict(zip(names, returned, strict=True))
    else:
        parts = returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})
    tensors = {str(name): part for name, part in parts.items() if isinstance(part, Tensor)}
    if isinstance(logits := getattr(returned, "logits", None), Tensor):
        tensors["logits"] = logits
    if not tensors:
        raise FedworthError(
            f"The model must return a tensor, or a tuple or dict with one, "
            f"not this {type(returned).__name__}."
        )
    return tensors


def choose_output(tensors: Mapping[str, Tensor], labels: Tensor, classes: int, stated: str | None) -> str:
    """Which of a model's returned tensors to score. `classes` is one more than the largest label."""
    listed = ", ".join(f"{name!r} {list(tensor.shape)}" for name, tensor in tensors.items())
    if stated is not None:
        if stated not in tensors:
            raise FedworthError(f"The model returns no output {stated!r}. It returns: {listed}.")
        return stated
    if "logits" in tensors:
        return "logits"
    by_row = [name for name, tensor in tensors.items() if tensor.shape[:1] == labels.shape[:1]]
    if len(by_row) <= 1:
        return next(iter(by_row or tensors))
    sizes = labels.numel(), labels.numel() * classes
    for name in by_row:
        # Of several that fit, the later ones are auxiliary heads or the same outputs in another form.
        if tensors[name].numel() in sizes and tensors[name].is_floating_point():
            return name
    raise FedworthError(
        f"The model returns several outputs, and the labels do not show which to score: {listed}. "
        "Name it with output=, or --output on the command line."
    )


def is_causal_language_model(module: nn.Module) -> bool:
    """Hugging Face's take the tokens themselves as labels, and shift them inside."""
    inner = module.get_base_model() if callable(getattr(module, "get_base_model", None)) else module  # type: ignore[operator]
    names = [kind.__name__ for kind in type(inner).__mro__]
    return "PreTrainedModel" in names and any(n.endswith(("ForCausalLM", "LMHeadModel")) for n in names)
