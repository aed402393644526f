"""A private copy of the user's model."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from fedworth.errors import FedworthError, refusing
from fedworth.run.states import State, match_keys
from fedworth.scoring.inputs import Inputs


class Network:
    """The user's model in evaluation mode and at least float32, addressed by the run's keys.

    Whatever the run did not record, such as a frozen backbone, stays as the user's model has it.
    """

    def __init__(self, model: nn.Module, initial: State, device: str | torch.device) -> None:
        self.device = find_device(device)
        self.module = private_copy(model)
        self.rows_at_once: int | None = None  # a larger batch is run in parts
        self.dtype = (
            torch.float64 if any(p.dtype == torch.float64 for p in model.parameters()) else torch.float32
        )
        self.module.to(self.device, self.dtype).eval()
        # Some layers fold one weight into another when they leave training mode, as LoRA's can.
        self.prepares_for_eval = any(
            type(part).train is not nn.Module.train for part in self.module.modules()
        )

        own = dict(
            chain(
                self.module.named_buffers(remove_duplicate=False),
                self.module.state_dict(keep_vars=True).items(),
            )
        )
        names = match_keys(initial, own, "The model does not match the run. The run", "the model")
        self.tensors = {key: own[name] for key, name in names.items()}
        for key, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise FedworthError(f"The model's {key!r} has no shape yet. Run the model once first.")
            if tensor.shape != initial[key].shape:
                raise FedworthError(
                    f"The model does not match the run: {key!r} has the shape {list(tensor.shape)} "
                    f"in the model and {list(initial[key].shape)} in the run."
                )
        self.load(initial)

    def parameters_and_buffers(self, keys: list[str]) -> tuple[list[str], list[str]]:
        """Sort `keys` in two, leaving out counters and the second names of tied weights."""
        distinct = {
            id(self.tensors[key]): key for key in reversed(keys) if self.tensors[key].is_floating_point()
        }
        trained = {id(parameter) for parameter in self.module.parameters()}
        return (
            [key for identity, key in reversed(distinct.items()) if identity in trained],
            [key for identity, key in reversed(distinct.items()) if identity not in trained],
        )

    def unrecorded(self) -> list[str]:
        """Trainable parameters that the run knows nothing of."""
        recorded = set(map(id, self.tensors.values()))
        return [
            name for name, p in self.module.named_parameters() if p.requires_grad and id(p) not in recorded
        ]

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        if self.prepares_for_eval:
            self.module.train()
        for key, tensor in state.items():
            self.tensors[key].copy_(tensor)
        if self.prepares_for_eval:
            self.module.eval()

    @contextmanager
    def fixed_randomness(self) -> Iterator[None]:
        """A model that is random even in evaluation mode makes the same draws for every coalition."""
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(0)
            yield

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Tensor:
        """The outputs [rows, outputs] for one batch."""
        if self.rows_at_once and inputs.rows > self.rows_at_once:
            return torch.cat(list(map(self, inputs.split(self.rows_at_once))))
        given = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in inputs)
        with refusing(f"The model fails on the test set ({given})", Exception):
            # A copy, because a forward pass may change its input in place.
            outputs = inputs.map(Tensor.clone).feed(self.module)
        return _as_rows(outputs, inputs.rows).to(self.dtype)


def _as_rows(outputs: Tensor, rows: int) -> Tensor:
    # A model that ends in squeeze() drops the row dimension of a batch of one.
    if (rows > 1 and outputs.shape[:1] != (rows,)) or sum(size > 1 for size in outputs.shape) > 1 + (
        rows > 1
    ):
        raise FedworthError(
            f"The model must return one row of outputs for each input, but gave the shape "
            f"{list(outputs.shape)} for {rows} inputs."
        )
    return outputs.reshape(rows, -1)


def private_copy(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise FedworthError(f"The model must be a torch.nn.Module, not this {type(model).__name__}.")
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        model, "_orig_mod"
    ):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    # deepcopy refuses tensors with a history, which weight_norm and cached activations leave on modules.
    attributes = (value for module in model.modules() for value in vars(module).values())
    detached = {id(t): t.detach().clone() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    with refusing("Cannot copy the model", Exception):
        return copy.deepcopy(model, detached)


def find_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with refusing(f"There is no device {device!r}", RuntimeError, TypeError):
        found = torch.device(device)
    if found.type != "cpu" and (found.type != "cuda" or (found.index or 0) >= torch.cuda.device_count()):
        raise FedworthError(
            f"The device {str(device)!r} is not available. Use 'auto', 'cpu' or a CUDA device that exists."
        )
    return found
