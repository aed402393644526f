"""A row of floats that Numba keeps in vector registers.

Left to itself the compiler sums into memory, which is several times slower.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import models, register_model

from fedworth.jit import compiler
from fedworth.kernels.program import WIDTH as WIDTH

_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
compiled = compiler(nogil=True, error_model="numpy")
# Callers leave out the first argument, which Numba's own annotation does not say.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
trailing_zeros: Callable[..., Any] = numbers.trailing_zeros


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, kind: Any, arguments: Any) -> Any:
    array = context.make_array(kind)(context, builder, arguments[0])
    element = cgutils.get_item_pointer(context, builder, kind, array, arguments[1:3])
    return builder.bitcast(element, _VECTOR.as_pointer())


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None))


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + WIDTH]"""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, array, arguments), align=4)

    return _LANES(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    """array[row, column : column + WIDTH] = lanes"""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[3], _pointer(context, builder, array, arguments), align=4)

    return types.void(array, types.intp, types.intp, _LANES), emit


@intrinsic
def add_multiple(_: Any, total: Any, factor: Any, lanes: Any) -> Any:
    """total + factor · lanes"""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        product = builder.fmul(_repeated(builder, arguments[1]), arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return _LANES(_LANES, types.float32, _LANES), emit


@intrinsic
def nonzero_bits(_: Any, lanes: Any) -> Any:
    """A whole number whose bit i is set unless lane i is 0."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        flags = builder.fcmp_unordered("!=", arguments[0], ir.Constant(_VECTOR, None))
        return builder.zext(builder.bitcast(flags, ir.IntType(WIDTH)), ir.IntType(64))

    return types.uint64(_LANES), emit
