"""A model's tensors that the run does not hold."""

from collections.abc import Sequence
from contextlib import suppress

from torch import nn

from fedworth.errors import FedworthError
from fedworth.scoring.inputs import Batch
from fedworth.scoring.module.network import Network
from fedworth.updates.roles import matching


def check_unrecorded(network: Network, sample: Batch, as_given: Sequence[str]) -> None:
    """Refuse a model in which training changes something that never reached the run."""
    module, recorded = network.module, network.recorded
    parameters = {name: p for name, p in module.named_parameters() if id(p) not in recorded}
    buffers = [n for n, b in module.named_buffers() if id(b) not in recorded and b.is_floating_point()]
    allowed = set(matching([*parameters, *buffers], as_given, "as_given", "the model's unrecorded tensors"))
    trainable = [name for name, p in parameters.items() if p.requires_grad and name not in allowed]
    unfrozen = [name for name in buffers if name not in allowed and not _is_frozen(module, name)]
    for kind, names in [
        ("trainable tensors", trainable),
        ("statistics", _changing(network, sample, unfrozen)),
    ]:
        if names:
            raise FedworthError(
                f"The run does not hold {len(names)} of the model's {kind}, such as {names[0]!r}, so the "
                "federation's real model is unknown. Record them too. If they were never trained, freeze "
                "their layers with requires_grad_(False). To score with them as the model has them now, "
                f"pass as_given=[{names[0]!r}, ...], or --as-given on the command line."
            )


def _is_frozen(module: nn.Module, buffer: str) -> bool:
    """A buffer is as frozen as the nearest layer around it that has parameters."""
    while buffer:
        buffer = buffer.rpartition(".")[0]
        if parameters := list(module.get_submodule(buffer).parameters()):
            return not any(parameter.requires_grad for parameter in parameters)
    return True


def _changing(network: Network, sample: Batch, names: list[str]) -> list[str]:
    """The buffers among `names` that a forward pass changes in training mode."""
    if not names:
        return []
    module = network.module
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with network.fixed_randomness(), suppress(FedworthError):
        module.train()
        network(sample)
    module.eval()
    changed = [name for name in names if not module.get_buffer(name).equal(before[name])]
    for name, buffer in before.items():
        module.get_buffer(name).data = buffer
    return changed
