"""Running a module with many sets of weights at once."""

import copy
import warnings
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedworth.errors import FedworthError
from fedworth.run.states import State
from fedworth.scoring.inputs import Batch, Inputs
from fedworth.scoring.model import agree, by_row
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.op_recorder import OpRecorder
from fedworth.updates import ModelBatch

_MOST_NUMBERS = 2**30
_BYTES_PER_NUMBER = 32  # of a card's memory: the numbers themselves take an eighth of it


def room_on(device: torch.device) -> int:
    """How many numbers to work on at once. It ignores what is free now, so that a call repeats exactly."""
    if device.type != "cuda":
        return _MOST_NUMBERS // 8
    return min(_MOST_NUMBERS, int(torch.cuda.get_device_properties(device).total_memory) // _BYTES_PER_NUMBER)


class Stack:
    """Takes `weights` stacked under the run's keys, and gives outputs [models, rows, ...]."""

    def __init__(self, network: Network, sample: Batch) -> None:
        self._network, self._forward = network, _Forward(network)
        own = chain(self._forward.named_parameters(), self._forward.named_buffers())
        names = {id(tensor): name for name, tensor in own}
        self._names = {key: names[id(tensor)] for key, tensor in network.tensors.items()}
        with network.fixed_randomness(), OpRecorder() as recorder:
            network(sample)
        made = sum(shape.numel() for call in recorder.calls for shape in call.made)
        self._numbers_per_input = made / max(1, sum(tensor.numel() for tensor in sample.inputs))

    @classmethod
    def checked(cls, network: Network, models: ModelBatch, batch: Batch) -> Stack | None:
        """None unless two `models` together give what each gives alone, on the same rows and on their own."""
        if network.prepares_for_eval or not batch.divisible:
            return None
        weights, sample = models.stacked(), batch.first(8)
        own = sample.inputs.map(lambda rows: torch.stack([rows, rows.flip(0)]))
        try:
            stack = cls(network, sample)
            for inputs, axis in ((sample.inputs, None), (own, 0)):
                found = stack._together(weights, inputs, axis)
                if not all(map(agree, found, stack._in_turn(weights, inputs, axis), strict=True)):
                    return None
        except Exception:  # as when it is random, or branches on a tensor's value
            return None
        return stack

    def at_once(self, inputs: Inputs) -> int:
        """How many models fit, if each is given that much."""
        numbers = self._numbers_per_input * sum(tensor.numel() for tensor in inputs)
        return int(room_on(self._network.device) // max(1, numbers))

    def __call__(self, weights: State, inputs: Inputs) -> Tensor:
        """Every model on the same `inputs`. They should be no more than `at_once`."""
        return self._run(weights, inputs, None)

    def on_own_rows(self, weights: State, inputs: Inputs) -> Tensor:
        """Each model on its part of `inputs`, [models, rows, ...]."""
        return self._run(weights, inputs, 0)

    def _run(self, weights: State, inputs: Inputs, axis: int | None) -> Tensor:
        try:
            return self._together(weights, inputs, axis)
        except FedworthError, RuntimeError:  # as when another program holds the card's memory
            pass
        return self._in_turn(weights, inputs, axis)

    @torch.no_grad()
    def _together(self, weights: State, inputs: Inputs, axis: int | None) -> Tensor:
        def one(state: State, tensors: list[Tensor]) -> Tensor:
            outputs = functional_call(self._forward, state, (inputs.holding(tensors),))
            return by_row(outputs, len(tensors[0]))

        named = {self._names[key]: stack.to(self._network.tensors[key]) for key, stack in weights.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # one call runs model by model
            outputs: Tensor = vmap(one, in_dims=(0, axis))(named, list(inputs))
        return outputs

    def _in_turn(self, weights: State, inputs: Inputs, axis: int | None) -> Tensor:
        outputs = []
        for index in range(len(next(iter(weights.values())))):
            own = inputs if axis is None else inputs.holding([tensor[index] for tensor in inputs])
            self._network.load({key: stack[index] for key, stack in weights.items()})
            with torch.no_grad():
                outputs.append(by_row(self._network.forward(own), len(next(iter(own)))).clone())
        return torch.stack(outputs)


class _Forward(nn.Module):
    """The network's tensors in other layers, since what a layer keeps of a stacked run is of no use later."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        tensors = chain(network.module.parameters(), network.module.buffers())
        self._network = copy.copy(network)
        self._network.module = self.module = copy.deepcopy(network.module, {id(t): t for t in tensors})
        for layer in self.module.modules():
            if isinstance(layer, nn.TransformerEncoderLayer):
                layer.activation_relu_or_gelu = 0  # or it makes one fused call, which cannot be stacked

    def forward(self, inputs: Inputs) -> Tensor:
        return self._network.forward(inputs)
