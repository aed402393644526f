"""PyTorch's process-wide state that decides how precise a result is, and whether it repeats."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_OPERATIONS = (
    _BACKENDS.cuda.matmul,
    *(_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
    *(_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn),
)


@contextmanager
def float32_arithmetic() -> Iterator[None]:
    """Results that repeat, and that agree between devices to float32's rounding.

    By default cuDNN convolves in TF32, which keeps three digits, and many programs let products do so too.
    """
    with ExitStack() as undo:
        _switch(undo, _BACKENDS.cudnn, "benchmark", False)
        _switch(undo, _BACKENDS.cudnn, "deterministic", True)
        reduced = [each for each in _OPERATIONS if each.fp32_precision not in ("ieee", "none")]
        for operation in reduced:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # PyTorch has older switches too. It refuses to read them where they disagree with the newer ones.
        with suppress(RuntimeError):
            _switch(undo, _BACKENDS.cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            if (products := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, products)
                torch.set_float32_matmul_precision("highest")
        for operation in reduced:
            operation.fp32_precision = "ieee"
        yield


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Fixed draws on the CPU and on `device`. It restores the caller's, and touches no other GPU."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def _switch(undo: ExitStack, owner: object, name: str, value: object) -> None:
    if (before := getattr(owner, name)) != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)
