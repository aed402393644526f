"""A private copy of the user's module."""

import copy
from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from fedworth.errors import FedworthError, refusing
from fedworth.run.states import State, match_keys
from fedworth.scoring.inputs import Batch, Inputs
from fedworth.scoring.model import Model, by_row
from fedworth.scoring.module.calling import call, choose_output, is_causal_language_model, returned_tensors
from fedworth.scoring.module.cost import operations
from fedworth.scoring.test_set import TestSet
from fedworth.updates.roles import computing_dtype, guess_buffers


class Network(Model):
    """The user's module in evaluation mode and at least float32, addressed by the run's keys.

    Whatever the run did not record, such as a frozen backbone, stays as the user's module has it.
    """

    name = "general"

    def __init__(self, model: nn.Module, initial: State, device: str | torch.device) -> None:
        self.device, self.module = find_device(device), private_copy(model)
        self.dtype, self.next_token = (
            computing_dtype(model.parameters()),
            is_causal_language_model(self.module),
        )
        self.rows_at_once: int | None = None  # a larger batch is run in parts
        self._output: str | None = None  # which of several returned tensors is scored
        self.module.to(self.device, self.dtype).eval()
        if self.next_token:
            self.module.config.use_cache = False  # type: ignore[union-attr]
        # Some layers fold one weight into another when they leave training mode, as LoRA's can.
        self.prepares_for_eval = any(
            type(part).train is not nn.Module.train for part in self.module.modules()
        )

        own = _own_tensors(self.module)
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
        live = [*self.module.parameters(), *self.module.buffers()]
        ids = set(map(id, live))
        # What a module's own state_dict() makes up, only its own load_state_dict() can put back.
        self._indirect = {key: name for key, name in names.items() if id(self.tensors[key]) not in ids}
        self.prepares_for_eval |= bool(self._indirect)
        self.recorded = set(map(id, self.tensors.values()))  # the module's tensors that the run sets
        if self._indirect:
            before = [tensor.clone() for tensor in live]
            self.load({key: initial[key] + 1 for key in self._indirect if initial[key].is_floating_point()})
            self.recorded |= {id(new) for new, old in zip(live, before, strict=True) if not new.equal(old)}
        self.load(initial)

    def parameters_and_buffers(self, keys: list[str]) -> tuple[list[str], list[str]]:
        """Sort `keys` in two, leaving out counters and the second names of tied weights."""
        distinct = {
            id(self.tensors[key]): key for key in reversed(keys) if self.tensors[key].is_floating_point()
        }
        trained = {id(parameter) for parameter in self.module.parameters()}
        trained |= {id(self.tensors[key]) for key in self._indirect if key not in guess_buffers(self.tensors)}
        return (
            [key for identity, key in reversed(distinct.items()) if identity in trained],
            [key for identity, key in reversed(distinct.items()) if identity not in trained],
        )

    @torch.no_grad()
    def adopt(self, test: TestSet, output: str | None) -> TestSet:
        """The test set on the device, in types and batches that the module takes. Also picks the output."""
        failures = []
        for cast in (self._floats_as_own, _whole_numbers_as_tokens, lambda tensor: tensor.to(self.dtype)):
            for rows in (2, len(test.batches[0])) if test.batches_were_chosen else (2,):
                sample = test.batches[0].first(rows).map(cast).map(self._placed)
                try:
                    with self.fixed_randomness():
                        tensors = self._returned(sample.inputs)
                except FedworthError as failure:
                    failures.append(failure)
                    continue
                classes = 1 + max(int(batch.labels.max()) for batch in test.batches)
                self._output = choose_output(tensors, sample.labels, classes, output)
                del tensors
                return self.fit_batches(test.holding([b.map(cast).map(self._placed) for b in test.batches]))
        raise failures[0]

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        if self.prepares_for_eval:
            self.module.train()
        self.copy_in(state)
        if self._indirect:
            with refusing(
                "The model's load_state_dict() does not take what its state_dict() gives", Exception
            ):
                made_up = {name: self.tensors[key] for key, name in self._indirect.items()}
                self.module.load_state_dict(self.module.state_dict() | made_up)
        if self.prepares_for_eval:
            self.module.eval()

    @torch.no_grad()
    def copy_in(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            self.tensors[key].copy_(tensor)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        if self.rows_at_once and len(batch) > self.rows_at_once and batch.divisible:
            first, *rest = map(self, batch.split(self.rows_at_once))
            return torch.cat([first, *(part.reshape(-1, *first.shape[1:]) for part in rest)])
        return by_row(self.forward(batch.inputs), len(batch))

    def forward(self, inputs: Inputs) -> Tensor:
        """The very tensor that the module returns."""
        tensors = self._returned(inputs)
        return tensors[self._output or next(iter(tensors))]

    def cost(self, batch: Batch) -> float:
        with self.fixed_randomness():
            return operations(lambda: self(batch)) / len(batch)

    def ingredients(self) -> Iterator[object]:
        yield self.module
        yield from (
            t for t in chain(self.module.parameters(), self.module.buffers()) if id(t) not in self.recorded
        )

    def _returned(self, inputs: Inputs) -> dict[str, Tensor]:
        given = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in inputs)
        with refusing(f"The model fails on the test set ({given})", Exception):
            # A copy, because a forward pass may change its input in place.
            return returned_tensors(call(self.module, inputs.map(Tensor.clone)))

    def _floats_as_own(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _placed(self, tensor: Tensor) -> Tensor:
        return self._floats_as_own(tensor).to(self.device)


def _whole_numbers_as_tokens(tensor: Tensor) -> Tensor:
    """A table gives token ids as floats."""
    return tensor if tensor.is_floating_point() and (tensor % 1 != 0).any() else tensor.long()


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers themselves, under their own names and those of its state dict."""
    named = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    own: dict[str, Tensor] = dict(chain(*named))
    if any(map(nn.parameter.is_lazy, own.values())):
        return own
    by_memory = {(t.data_ptr(), t.shape, t.stride()): t for t in own.values()}
    for name, saved in module.state_dict().items():
        if isinstance(saved, Tensor) and name not in own:
            own[name] = by_memory.get((saved.data_ptr(), saved.shape, saved.stride()), saved)
    return own


def private_copy(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise FedworthError(
            f"The model must be a torch.nn.Module or a function predict(weights, inputs), "
            f"not this {type(model).__name__}."
        )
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
