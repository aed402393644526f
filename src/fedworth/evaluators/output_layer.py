"""Finding the layer that gives a model's outputs, by watching it run."""

from typing import Any

from torch.overrides import TorchFunctionMode

from fedworth.evaluators.inputs import Inputs
from fedworth.evaluators.network import Network
from fedworth.evaluators.tracing import tensors_in


def output_layer(network: Network, sample: Inputs) -> list[str]:
    """The run's keys for the last weight matrix used and its bias, if they have a row for each output.

    The order in which a module declares its layers says nothing, unless it is scripted and cannot be watched.
    """
    with network.fixed_randomness(), _Uses() as uses:
        outputs = network(sample).shape[1]
    matrices = [
        (layer, tensor)
        for layer in network.module.modules()
        for tensor in layer.parameters(recurse=False)
        if tensor.ndim > 1
    ]
    matrices.sort(key=lambda pair: uses.latest.get(id(pair[1]), 0))
    if not matrices or len(matrices[-1][1]) != outputs:
        return []
    layer, weight = matrices[-1]
    own = {
        id(tensor)
        for tensor in layer.parameters(recurse=False)
        if tensor is weight or tensor.shape == (outputs,)
    }
    return [key for key, tensor in network.tensors.items() if id(tensor) in own]


class _Uses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.latest: dict[
            int, int
        ] = {}  # by a tensor's id, the number of the last call that computed with it
        self._calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(True for _ in tensors_in(result)):  # asking for a shape or a device is no use of it
            self._calls += 1
            self.latest |= dict.fromkeys(map(id, tensors_in([args, kwargs])), self._calls)
        return result
