"""Finding the layer that gives a model's outputs, by watching it run."""

from fedworth.scoring.inputs import Batch
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.op_recorder import OpRecorder


def output_layer(network: Network, sample: Batch, outputs: int) -> list[str]:
    """The run's keys for the last weight matrix used and its bias, if they have a row for each output.

    The order in which a module declares its layers says nothing, unless it is scripted and cannot be watched.
    """
    with network.fixed_randomness(), OpRecorder() as recorder:
        network(sample)
    matrices = [
        (layer, tensor)
        for layer in network.module.modules()
        for tensor in layer.parameters(recurse=False)
        if tensor.ndim > 1
    ]
    last_use = {tensor: number for number, call in enumerate(recorder.calls) for tensor in call.given}
    matrices.sort(key=lambda pair: last_use.get(id(pair[1]), -1))
    if not matrices or len(matrices[-1][1]) != outputs:
        return []
    layer, weight = matrices[-1]
    own = {
        id(tensor)
        for tensor in layer.parameters(recurse=False)
        if tensor is weight or tensor.shape == (outputs,)
    }
    return [key for key, tensor in network.tensors.items() if id(tensor) in own]
