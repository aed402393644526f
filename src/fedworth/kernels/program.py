"""Small vector programs, written in Python and compiled by LLVM on the spot.

That takes a few hundredths of a second, where importing Numba alone takes ten times as long. The Python runs
once, to write the program: a loop over `Program.range` becomes a loop in it, and any other is unrolled.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

Value = Any  # in the program: a whole number, a float or a row of lanes
Shape = tuple[int | str, ...]  # a name stands for a size that may differ from call to call

# Six rows of lanes must fit in the registers with room to spare.
WIDTH = 64 if binding.get_host_cpu_features().get("avx512f") else 16
_WHOLE, _FLOAT = ir.IntType(64), ir.FloatType()
_LANES = ir.VectorType(_FLOAT, WIDTH)


def whole(number: int | Value) -> Value:
    return _WHOLE(number) if isinstance(number, int) else number


def lanes(number: float) -> Value:
    return _LANES([number] * WIDTH)


@dataclass(frozen=True)
class Array:
    """A view of 32-bit numbers, indexed one axis at a time."""

    code: Program
    pointer: Value
    strides: tuple[Value, ...]

    def __getitem__(self, index: int | Value) -> Array:
        return Array(self.code, self.after(index).pointer, self.strides[1:])

    def after(self, start: int | Value) -> Array:
        """self[start:]"""
        offset = self.code.mul(whole(start), self.strides[0])
        return Array(self.code, self.code.gep(self.pointer, [offset]), self.strides)

    def transposed(self) -> Array:
        """With the first two axes swapped."""
        return Array(self.code, self.pointer, (self.strides[1], self.strides[0], *self.strides[2:]))

    def load(self, kind: Any = _LANES) -> Value:
        return self.code.load(self.code.bitcast(self.pointer, kind.as_pointer()), align=4)

    def store(self, value: Value) -> None:
        self.code.store(value, self.code.bitcast(self.pointer, value.type.as_pointer()), align=4)

    def repeated(self) -> Value:
        """Its number, in every lane."""
        first = self.code.insert_element(_LANES(None), self.load(_FLOAT), whole(0))
        return self.code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


class Program(ir.IRBuilder):  # type: ignore[misc]
    """A function of contiguous float32 tensors on the CPU. Write it with `arrays` and `sizes`."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        names = list(
            dict.fromkeys(size for each in shapes.values() for size in each if isinstance(size, str))
        )
        kind = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer()] * len(shapes) + [_WHOLE] * len(names))
        function = ir.Function(ir.Module(), kind, "program")
        super().__init__(function.append_basic_block())
        self.sizes: dict[str, Value] = dict(zip(names, function.args[len(shapes) :], strict=True))
        self.arrays = {
            name: Array(self, pointer, self._strides(shape))
            for (name, shape), pointer in zip(shapes.items(), function.args, strict=False)
        }

    @contextmanager
    def loop(self, stop: int | Value, step: int = 1, carried: list[Value] | None = None) -> Iterator[Value]:
        """`for index in range(0, stop, step)`. What the body leaves in `carried` goes to the next turn."""
        carried = [] if carried is None else carried
        before, (head, body, after) = self.block, [self.append_basic_block() for _ in range(3)]
        self.branch(head)
        self.position_at_end(head)
        index, *held = variables = [self.phi(value.type) for value in (whole(0), *carried)]
        for variable, value in zip(variables, (whole(0), *carried), strict=True):
            variable.add_incoming(value, before)
        self.cbranch(self.icmp_signed("<", index, whole(stop)), body, after)
        self.position_at_end(body)
        carried[:] = held
        yield index
        for variable, value in zip(variables, (self.add(index, whole(step)), *carried), strict=True):
            variable.add_incoming(value, self.block)
        self.branch(head)
        self.position_at_end(after)
        carried[:] = held

    def range(self, stop: int | Value, step: int = 1) -> Iterator[Value]:
        with self.loop(stop, step) as index:
            yield index

    def add_product(self, total: Value, left: Value, right: Value) -> Value:
        return self.fadd(total, self.fmul(left, right, flags=["contract"]), flags=["contract"])

    def compiled(self) -> Callable[[Mapping[str, Tensor]], None]:
        """It takes the tensors by name, and lets other threads run."""
        self.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self.module)), machine)
        engine.finalize_object()
        kinds = [ctypes.c_void_p] * len(self._shapes) + [ctypes.c_int64] * len(self.sizes)
        function = ctypes.CFUNCTYPE(None, *kinds)(engine.get_function_address("program"))
        function.engine = engine  # type: ignore[attr-defined]  # it owns the machine code
        return lambda tensors: function(*self._arguments(tensors))

    def _arguments(self, tensors: Mapping[str, Tensor]) -> list[int]:
        """Machine code checks no bounds, so every tensor must be just as declared."""
        sizes: dict[str, int] = {}
        for name, shape in self._shapes.items():
            tensor = tensors[name]
            expected = tuple(
                sizes.setdefault(size, found) if isinstance(size, str) else size
                for size, found in zip(shape, tensor.shape, strict=True)
            )
            is_plain = tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
            if tensor.shape != expected or not is_plain:
                raise ValueError(f"{name} must be a contiguous float32 tensor of the shape {expected}.")
        return [*(tensors[name].data_ptr() for name in self._shapes), *sizes.values()]

    def _strides(self, shape: Sequence[int | str]) -> tuple[Value, ...]:
        strides = [whole(1)]
        for size in reversed(shape[1:]):
            strides.append(self.mul(strides[-1], self.sizes[size] if isinstance(size, str) else whole(size)))
        return tuple(reversed(strides))
