"""Finding the layer that gives a model's outputs, by watching it run."""

from torch import Tensor, nn

from fedworth.scoring.inputs import Batch
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.op_recorder import OpRecorder


def output_layer(network: Network, sample: Batch, outputs: int) -> list[str]:
    """The run's keys for the last weight matrix used and its bias, if they have a row for each output."""
    last = _last_matrix(network, sample)
    if not last or len(last[1]) != outputs:
        return []
    layer, weight = last
    own = {id(t) for t in layer.parameters(recurse=False) if t is weight or t.shape == (outputs,)}
    return [key for key, tensor in network.tensors.items() if id(tensor) in own]


def last_layer_width(network: Network, sample: Batch) -> int | None:
    last = _last_matrix(network, sample)
    return len(last[1]) if last else None


def _last_matrix(network: Network, sample: Batch) -> tuple[nn.Module, Tensor] | None:
    """The order in which layers are declared says nothing, but a scripted module cannot be watched."""
    with network.fixed_randomness(), OpRecorder() as recorder:
        network(sample)
    matrices = [
        (layer, tensor)
        for layer in network.module.modules()
        for tensor in layer.parameters(recurse=False)
        if tensor.ndim > 1
    ]
    last_use = {tensor: number for number, call in enumerate(recorder.calls) for tensor in call.given}
    return max(reversed(matrices), key=lambda pair: last_use.get(id(pair[1]), -1), default=None)
