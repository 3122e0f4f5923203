"""Explicit float32 SIMD vectors for Numba, emitted as portable LLVM IR.

Numba's auto-vectoriser cannot keep a tile of accumulators in registers, and Numba has no 16-bit
floats. So float16 is passed as uint16, bfloat16 as int16 and FP8 as uint8, and each is converted to
float32 as it is loaded. Nothing here checks bounds.
"""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lora.kernels.simd.float8 import I8, to_float8, widen_float8
from lora.kernels.simd.float16 import (
    FLOAT,
    I16,
    I32,
    to_bfloat16,
    to_float16,
    widen_bfloat16,
    widen_float16,
)

LANES = 16  # float32 values per vector
I64 = ir.IntType(64)
VECTOR, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
# By Numba's element type: its LLVM type, and its conversions to and from float32.
CONVERSIONS = {
    types.uint16: (I16, widen_float16, to_float16),
    types.int16: (I16, widen_bfloat16, to_bfloat16),
    types.uint8: (I8, widen_float8, to_float8),
}
View = tuple[Any, int]  # A matrix in jitted code: a pointer, and a row stride in elements


def call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, whose return type is `result`."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch into the L2 cache. An address out of bounds is harmless."""
    pointer = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


class Matrix:
    """A `View` at code generation time. Each method emits instructions through `builder`.

    `stored` is the Numba element type: float32, or one of the keys of `CONVERSIONS`.
    """

    def __init__(self, builder: Any, view: Any, stored: Any) -> None:
        self._builder, self._stored = builder, stored
        self._pointer, self._stride = cgutils.unpack_tuple(builder, view)

    def address(self, row: Any, col: Any) -> Any:
        row, col = (I64(i) if isinstance(i, int) else i for i in (row, col))
        builder = self._builder
        return builder.gep(self._pointer, [builder.add(builder.mul(row, self._stride), col)])

    def moved(self, elements: Any) -> "Matrix":
        """The matrix with this one's stride that begins so many elements later."""
        other = copy(self)
        other._pointer = self.address(0, elements)
        return other

    def load(self, row: Any, col: Any, count: Any = None) -> Any:
        """Load `LANES` elements as a float32 vector.

        With `count`, only that many are read and the other lanes are zero. The matrix must then be
        stored as float32.
        """
        builder, address = self._builder, self.address(row, col)
        if count is not None:
            rest = I32(4), self._lanes_below(count), VECTOR(None)
            return call(builder, "llvm.masked.load.v16f32.p0", VECTOR, address, *rest)
        if self._stored == types.float32:
            return self._load(address, VECTOR)
        kind, widen, _ = CONVERSIONS[self._stored]
        return widen(builder, self._load(address, ir.VectorType(kind, LANES)))

    def load_bytes(self, row: Any, count: int) -> Any:
        """Load `count` bytes from the start of a row, with no conversion."""
        return self._load(self.address(row, 0), ir.VectorType(I8, count))

    def broadcast(self, row: Any, col: Any) -> Any:
        """Load one element of a float32 matrix into every lane of a vector."""
        return self._repeat(self._builder.load(self.address(row, col), typ=FLOAT))

    def store(self, row: Any, col: Any, values: Any, count: Any = None) -> None:
        """Store a vector, or only its first `count` lanes, in a float32 matrix."""
        builder = self._builder
        address = builder.bitcast(self.address(row, col), VECTOR.as_pointer())
        if count is None:
            builder.store(values, address, align=1)
        else:
            rest = address, I32(4), self._lanes_below(count)
            call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), values, *rest)

    def store_one(self, row: Any, col: Any, value: Any) -> None:
        """Round one float32 to the nearest value of the stored type, and write it."""
        if self._stored != types.float32:
            value = CONVERSIONS[self._stored][2](self._builder, value)
        self._builder.store(value, self.address(row, col))

    def prefetch(self, row: Any, col: Any) -> None:
        prefetch(self._builder, self.address(row, col))

    def _load(self, address: Any, kind: Any) -> Any:
        builder = self._builder
        return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)

    def _repeat(self, value: Any) -> Any:
        lanes = ir.VectorType(value.type, LANES)(ir.Undefined)
        first = self._builder.insert_element(lanes, value, I32(0))
        return self._builder.shuffle_vector(first, lanes, ir.VectorType(I32, LANES)(None))

    def _lanes_below(self, count: Any) -> Any:
        lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
        return self._builder.icmp_signed("<", lanes, self._repeat(self._builder.trunc(count, I32)))


def emits(emit: Callable[..., None]) -> Callable[..., None]:
    """Decorator that turns a code generator, `emit(builder, *arguments)`, into a Numba intrinsic.

    Jitted code calls the result without `builder`. `emit` receives each `View` argument as a
    `Matrix`, and the others as LLVM values, with integers widened to int64.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            Matrix(builder, value, kind[0].dtype) if isinstance(kind, types.Tuple) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        emit(builder, *arguments)
        return context.get_dummy_value()

    def typer(_: Any, *kinds: Any) -> Any:
        return types.void(
            *(types.int64 if k in types.integer_domain else k for k in kinds)
        ), generate

    typer.__name__ = typer.__qualname__ = emit.__name__
    # Numba matches a call's arguments against the typer's parameters, skipping the first.
    typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    return intrinsic(typer)


@intrinsic
def view(_: Any, array: Any, start: Any, stride: Any) -> Any:
    """Return a `View` of a C-contiguous array, from flat offset `start`, with row `stride`."""
    if array.layout != "C":
        raise TypeError("a view needs a contiguous array")
    result = types.Tuple([types.CPointer(array.dtype), types.int64])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return context.make_tuple(builder, result, [builder.gep(data, [values[1]]), values[2]])

    return result(array, types.int64, types.int64), generate


@intrinsic
def subview(_: Any, rows: Any, row: Any, col: Any) -> Any:
    """Return the sub-matrix `rows[row:, col:]` of a `View`."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = Matrix(builder, values[0], rows[0].dtype).address(*values[1:])
        return builder.insert_value(values[0], address, 0)

    return rows(rows, types.int64, types.int64), generate


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    """Reinterpret the bits of an int32 as a float32."""
    return types.float32(bits), lambda _, builder, __, values: builder.bitcast(values[0], FLOAT)


@emits
def store_one(builder: Any, out: Matrix, row: Any, col: Any, value: Any) -> None:
    """`Matrix.store_one`, for jitted code."""
    out.store_one(row, col, value)
