"""Sixteen-lane float32 vectors for Numba, as portable LLVM IR.

Numba's auto-vectoriser cannot keep a tile of accumulators in registers, and has no 16-bit floats.
So float16 travels as uint16 and bfloat16 as int16, and both widen to float32 as they are loaded.
A `View` is a pointer and a row stride. Nothing here checks bounds.
"""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

# OpenMP's workers wake fastest, and a step makes hundreds of short parallel calls.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def _cache_folder() -> str:
    """Numba would miss a change in a file that a kernel inlines, so all of them name the folder."""
    root = Path(__file__).parents[2]
    patterns = "lora/directory.py", "lora/kernels/*.py", "worker/kernels/**/*.py"
    sources = sorted(
        path
        for p in patterns
        for path in root.glob(p)
        if "gpu" not in path.relative_to(root).as_posix()
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return str(Path(numba.config.CACHE_DIR or Path(caches, "polyrank"), digest[:16]))


numba.config.CACHE_DIR = _cache_folder()

LANES = 16
Array = NDArray[Any]
View = tuple[Any, int]

inline = numba.njit(fastmath=True, error_model="numpy", forceinline=True)
serial = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True)
threaded = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True, parallel=True)

_CARRIERS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}
_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def as_array(tensor: torch.Tensor) -> Array:
    carrier = _CARRIERS.get(tensor.dtype)
    return (tensor.view(carrier) if carrier else tensor).numpy()


def team() -> tuple[int, Array]:
    """How many threads a kernel may use, and a fresh counter for them to claim tasks from."""
    return numba.get_num_threads(), np.zeros(1, np.int64)


class _VectorType(types.Type):
    pass


_vector = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _emits(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, argument types, *values)` into a function that jitted code can call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
                value = emit(builder, kinds, *values)
                return context.get_dummy_value() if value is None else value

            return result(*kinds), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        # Numba matches a call against the typer's parameters, less the first.
        parameters = list(inspect.signature(emit).parameters.values())[1:]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return intrinsic(typer)

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def _address(builder: Any, view: Any, row: Any, col: Any) -> Any:
    pointer, stride = cgutils.unpack_tuple(builder, view)
    row, col = builder.sext(row, _I64), builder.sext(col, _I64)
    return builder.gep(pointer, [builder.add(builder.mul(row, stride), col)])


def _repeat(builder: Any, value: Any) -> Any:
    lanes = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(lanes, value, _I32(0))
    return builder.shuffle_vector(first, lanes, ir.VectorType(_I32, LANES)(None))


def _lanes_below(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _repeat(builder, builder.trunc(count, _I32)))


@intrinsic
def view(_: Any, array: Any, start: Any, stride: Any) -> Any:
    """The rows that begin at a flat offset in a contiguous array."""
    result = types.Tuple([types.CPointer(array.dtype), types.int64])

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return context.make_tuple(builder, result, [builder.gep(data, [values[1]]), values[2]])

    return result(array, types.int64, types.int64), generate


@_emits(_vector)
def zeros(builder: Any, kinds: Any) -> Any:
    return _VECTOR(None)


@_emits(_vector)
def load(builder: Any, kinds: Any, rows: Any, row: Any, col: Any) -> Any:
    """Sixteen values of any stored type."""
    address, stored = _address(builder, rows, row, col), kinds[0][0].dtype

    def read(element: Any) -> Any:
        lanes = ir.VectorType(element, LANES)
        return builder.load(builder.bitcast(address, lanes.as_pointer()), align=1, typ=lanes)

    if stored == types.float32:
        return read(_FLOAT)
    if stored == types.uint16:
        return builder.fpext(read(ir.HalfType()), _VECTOR)
    wide = builder.zext(read(ir.IntType(16)), ir.VectorType(_I32, LANES))
    return builder.bitcast(builder.shl(wide, _repeat(builder, _I32(16))), _VECTOR)


@_emits(_vector)
def load_first(builder: Any, kinds: Any, rows: Any, row: Any, col: Any, count: Any) -> Any:
    """`count` float32 values, then zeros."""
    address = builder.bitcast(_address(builder, rows, row, col), _VECTOR.as_pointer())
    mask = _lanes_below(builder, count)
    return _call(
        builder, "llvm.masked.load.v16f32.p0", _VECTOR, address, _I32(4), mask, _VECTOR(None)
    )


@_emits(types.void)
def store(builder: Any, kinds: Any, rows: Any, row: Any, col: Any, count: Any, lanes: Any) -> None:
    """Write the first `count` lanes as float32."""
    address = builder.bitcast(_address(builder, rows, row, col), _VECTOR.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), True) as (
        whole,
        part,
    ):
        with whole:
            builder.store(lanes, address, align=1)
        with part:
            mask = _lanes_below(builder, count)
            _call(
                builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), lanes, address, _I32(4), mask
            )


@_emits(types.void)
def store_one(builder: Any, kinds: Any, rows: Any, row: Any, col: Any, value: Any) -> None:
    """Round one float32 to the nearest value of the stored type, and write it."""
    address, stored = _address(builder, rows, row, col), kinds[0][0].dtype
    if stored == types.uint16:
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))
    elif stored == types.int16:
        bits = builder.bitcast(value, _I32)
        to_even = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        value = builder.trunc(builder.lshr(builder.add(bits, to_even), _I32(16)), ir.IntType(16))
    builder.store(value, address)


@_emits(_vector)
def broadcast(builder: Any, kinds: Any, rows: Any, row: Any, col: Any) -> Any:
    """One float32 value in every lane."""
    return _repeat(builder, builder.load(_address(builder, rows, row, col), typ=_FLOAT))


@_emits(_vector)
def add(builder: Any, kinds: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@_emits(_vector)
def fma(builder: Any, kinds: Any, a: Any, b: Any, addend: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, a, b, addend)


@_emits(types.float32)
def total(builder: Any, kinds: Any, lanes: Any) -> Any:
    name = "llvm.vector.reduce.fadd.v16f32"
    return _call(builder, name, _FLOAT, _FLOAT(-0.0), lanes, fastmath=("reassoc",))


@_emits(types.void)
def prefetch(builder: Any, kinds: Any, rows: Any, row: Any, col: Any) -> None:
    """Start a read into the level 2 cache. Any address is safe."""
    address = builder.bitcast(_address(builder, rows, row, col), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


@_emits(types.float32)
def from_bits(builder: Any, kinds: Any, bits: Any) -> Any:
    """The float32 whose bits are those of an int32."""
    return builder.bitcast(bits, _FLOAT)


@_emits(types.int64)
def next_task(builder: Any, kinds: Any, counter: Any) -> Any:
    """Claim a number from a view of a shared int64, so that a delayed thread just takes fewer."""
    return builder.atomic_rmw("add", builder.extract_value(counter, 0), _I64(1), "monotonic")
