"""The trained top of a module, as a model whose inputs are the backbone's activations."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from fedworth.errors import refusing
from fedworth.scoring.inputs import Inputs
from fedworth.scoring.module.activations import Activation
from fedworth.scoring.module.network import Network
from fedworth.scoring.module.splitting import CannotSplitError, Split

Form = tuple[tuple[torch.Size, torch.dtype], ...]  # of one row of each input


class Variant:
    """The top for batches of one kind, such as those of one length, with any number of rows."""

    def __init__(self, one: Split, other: Split) -> None:
        """From two such batches of different sizes."""
        program = one.top.for_any_rows(one.rows, other.top, other.rows)
        if program is None:
            raise CannotSplitError("The top's calls depend on the batch.")
        self.program = program
        self._taken = [
            first if first.shape == second.shape else Activation(first, one.rows, second, other.rows)
            for first, second in zip(one.activations, other.activations, strict=True)
        ]
        self._activations = [each for each in self._taken if isinstance(each, Activation)]
        if not self._activations or not self.takes(other):
            raise CannotSplitError("What the top takes is neither constant nor made of rows.")
        self.form = _form(self.inputs(one))

    def takes(self, split: Split) -> bool:
        return (
            len(split.activations) == len(self._taken)
            and all(
                known.fits(new, split.rows) if isinstance(known, Activation) else identical(known, new)
                for known, new in zip(self._taken, split.activations, strict=True)
            )
            and self.program.matches(split.top, split.rows)
        )

    def inputs(self, split: Split) -> Inputs:
        pairs = zip(self._taken, split.activations, strict=True)
        by_row = [known.by_row(new, split.rows) for known, new in pairs if isinstance(known, Activation)]
        return Inputs(tuple(tensor.contiguous() for tensor in by_row))

    def __call__(self, held: list[Tensor], inputs: list[Tensor]) -> Tensor:
        given = iter(inputs)
        taken = [
            known.restored(next(given)) if isinstance(known, Activation) else known.clone()
            for known in self._taken
        ]
        return self.program([*held, *taken], len(inputs[0]))


class TopModule(nn.Module):
    """It shares its tensors with the whole module, and looks them up anew in each call, as a layer does."""

    def __init__(self, variants: Collection[Variant], trained: Collection[Tensor]) -> None:
        super().__init__()
        tensors = dict.fromkeys(chain(trained, *(variant.program.held for variant in variants)))
        names = {id(tensor): str(number) for number, tensor in enumerate(tensors)}
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(names[id(tensor)], tensor)
            else:
                self.register_buffer(names[id(tensor)], tensor)
        self._variants = {each.form: (each, [names[id(t)] for t in each.program.held]) for each in variants}
        if len(self._variants) < len(variants):
            raise CannotSplitError("A batch's activations do not show which calls the top makes.")

    def forward(self, *inputs: Tensor) -> Tensor:
        variant, names = self._variants[_form(Inputs(inputs))]
        return variant([getattr(self, name) for name in names], list(inputs))


class Top(Network):
    def __init__(
        self, whole: Network, variants: Collection[Variant], trained: Collection[Tensor], prepares: bool
    ) -> None:
        """`prepares`: whether the whole module changes its tensors when it leaves training mode."""
        self._whole, self.module, self.prepares_for_eval = whole, TopModule(variants, trained), prepares
        self.device, self.dtype, self.next_token = whole.device, whole.dtype, whole.next_token
        own = set(map(id, chain(self.module.parameters(), self.module.buffers())))
        self.tensors = {key: tensor for key, tensor in whole.tensors.items() if id(tensor) in own}
        self.recorded, self.rows_at_once = whole.recorded, None

    def load(self, state: Mapping[str, Tensor]) -> None:
        (self._whole.load if self.prepares_for_eval else self._whole.copy_in)(state)

    def forward(self, inputs: Inputs) -> Tensor:
        with refusing("The model's trained layers fail on the test set", Exception):
            outputs: Tensor = self.module(*(tensor.to(self.device) for tensor in inputs))
        return outputs

    def ingredients(self) -> Iterator[object]:
        return self._whole.ingredients()


def identical(tensor: Tensor, other: Tensor) -> bool:
    """NaN counts as itself."""
    same_kind = (tensor.shape, tensor.dtype) == (other.shape, other.dtype)
    return same_kind and torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)


def _form(inputs: Inputs) -> Form:
    return tuple((tensor.shape[1:], tensor.dtype) for tensor in inputs)
