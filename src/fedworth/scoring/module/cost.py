"""Counting the arithmetic of products, convolutions, attention and recurrent layers.

PyTorch's own counter takes a second to import, and misses the last two on the CPU.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fedworth.scoring.module.op_recorder import OpRecorder, tensors_in


def operations(run: Callable[[], object]) -> int:
    """Two for each multiplication, on any device."""
    # Under the recorder, transformer layers leave their fused kernels and show their products.
    with OpRecorder(), _Counter() as counter:  # type: ignore[no-untyped-call]
        run()
    return 2 * int(counter.multiplications)


class _Counter(TorchDispatchMode):
    multiplications = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _COMPOSITE:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        self.multiplications += _multiplications(name, args, result)
        return result


# Only in inference mode do these arrive whole.
_COMPOSITE = {
    *("linear", "matmul", "einsum", "tensordot", "scaled_dot_product_attention", "lstm", "gru"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in "123"),
}


def _multiplications(name: str, args: tuple[Any, ...], result: Any) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return int(result.numel() * args[1 if "add" in name else 0].shape[-1])
    if name in ("convolution", "_convolution"):
        given, weight, transposed = args[0], args[1], args[6]
        return int((given if transposed else result).numel() * weight.shape[1:].numel())
    if name.startswith("_scaled_dot_product") and isinstance(args[2], Tensor):
        query, key, value = args[:3]
        return int(query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = tensors_in(args[1:3] if name == "mkldnn_rnn_layer" else args[1])
        return int(args[0].shape[:-1].numel() * sum(each.numel() for each in weights if each.ndim == 2))
    return 0
