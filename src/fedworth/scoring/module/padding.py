"""Watching a TransformerEncoder takes it off its fast path, which differs where a row is padded."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_FORWARD = nn.TransformerEncoder.forward


@contextmanager
def padding_as_when_unwatched(module: nn.Module) -> Iterator[None]:
    with ExitStack() as hooks:
        for part in module.modules():
            if (
                getattr(part, "use_nested_tensor", False)
                and getattr(part.forward, "__func__", None) is _FORWARD
            ):
                hooks.enter_context(part.register_forward_hook(_as_fast_path, with_kwargs=True, prepend=True))
        yield


def _as_fast_path(encoder: Any, args: Any, kwargs: dict[str, Any], hidden: Tensor) -> Tensor:
    """Its layers leave zeros in the padding."""
    given = inspect.signature(_FORWARD).bind(encoder, *args, **kwargs).arguments
    mask = given.get("src_key_padding_mask")
    if mask is None or given.get("mask") is not None or not torch.backends.mha.get_fastpath_enabled():
        return hidden
    padding = mask != 0
    if encoder.mask_check and (padding[:, :-1] & ~padding[:, 1:]).any():  # it takes padding only at the end
        return hidden
    zeros = hidden.new_zeros(hidden.shape[-1])
    return torch.where(padding[..., None], encoder.norm(zeros) if encoder.norm else zeros, hidden)
