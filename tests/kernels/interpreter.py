"""Makes Triton's interpreter compute in bfloat16, and check every address that a kernel uses.

Every test that is marked `interpreted` runs under this. A launch fails if it uses an address
outside its arguments, reads memory that nothing wrote, or has a cell that one program writes and
another uses. It cannot see a race among one program's threads, nor a fault of Triton's compiler.
"""

import weakref
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
)

from worker.kernels import gpu

# New tensors are filled with this, which is a NaN in every float type.
UNWRITTEN = -2
UNWRITTEN_BY_SIZE = {2: 0xFFFE, 4: 0xFFFE_FFFE, 8: 0xFFFE_FFFE_FFFE_FFFE}


class SanitizerError(Exception):
    pass


def install(monkeypatch):
    _skip_needless_work(monkeypatch)
    _compute_in_bfloat16(monkeypatch)
    _Sanitizer().install(monkeypatch)
    _let_padding_rows_be_read(monkeypatch)


def _let_padding_rows_be_read(monkeypatch):
    """Attention does not write a padding row, and the next product may read it all the same."""

    def attend(q, batch, *arguments):
        return kernel(q, batch, *arguments).masked_fill_(batch.positions[:, None] < 0, torch.nan)

    kernel = gpu.attend
    monkeypatch.setattr(gpu, "attend", attend)


def _skip_needless_work(monkeypatch):
    """Most of the interpreter's time goes to these two, and neither changes a result."""
    patched, launch, call = set(), GridExecutor.__call__, InterpretedFunction.__call__

    def patching_once(function, *arguments, **options):
        """A call within a kernel would patch Triton's language anew."""
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", patching_once)
    monkeypatch.setattr(GridExecutor, "__call__", fresh_launch)
    # It tests each integer operation for overflow, and outside its debug mode drops the answer.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(values):
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _compute_in_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as uint16, and would do its arithmetic on those integers."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, source, to):
        source = _widened(source)
        return _narrowed(source.data) if to.scalar == tl.bfloat16 else cast(self, source, to)

    def binary_op(self, left, right, operation):
        result = binary(self, _widened(left), _widened(right), operation)
        is_narrow = left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _narrowed(result.data) if is_narrow else result

    def create_dot(self, a, b, *others):
        return dot(self, _widened(a), _widened(b), *others)

    for function in cast_impl, binary_op, create_dot:
        monkeypatch.setattr(builder, function.__name__, function)


class _Sanitizer:
    def __init__(self):
        self._new = weakref.WeakSet()  # the storages that `empty` made

    def install(self, monkeypatch):
        builder, launch = InterpreterBuilder, GridExecutor.__call__
        load, store = builder.create_masked_load, builder.create_masked_store

        def checked_launch(executor, *arguments, **options):
            self._begin(executor.fn.__name__, [*arguments, *options.values()])
            launch(executor, *arguments, **options)
            self._check_sharing()

        def checked_load(own, pointers, mask, *others):
            is_new = self._note(self._reads, own.grid_idx, pointers, mask)
            values = load(own, pointers, mask, *others)
            if is_new and np.logical_and(_is_unwritten(values.data), mask.data).any():
                raise SanitizerError(f"{self._kernel} reads memory that nothing wrote")
            return values

        def checked_store(own, pointers, values, mask, *others):
            self._note(self._writes, own.grid_idx, pointers, mask)
            if values.dtype.scalar.is_floating() and _is_unwritten(values.data).any():
                # A padding row's NaN, which came through one of torch's operations.
                bits = values.data.view(f"u{values.data.itemsize}") | _is_unwritten(values.data)
                values = TensorHandle(bits.view(values.data.dtype), values.dtype)
            return store(own, pointers, values, mask, *others)

        monkeypatch.setattr(GridExecutor, "__call__", checked_launch)
        # The arguments are on the host already, and a copy would touch all of a sparse mapping.
        monkeypatch.setattr(GridExecutor, "_init_args_hst", lambda _, *both: both)
        monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
        monkeypatch.setattr(builder, "create_masked_load", checked_load)
        monkeypatch.setattr(builder, "create_masked_store", checked_store)
        with torch.device("cpu"):  # torch lists its constructors once, and must not list ours
            torch.empty(0)
        for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
            monkeypatch.setattr(owner, name, self._filling(getattr(owner, name)))

    def _filling(self, empty):
        def filled(*arguments, **options):
            tensor = empty(*arguments, **options)
            if tensor.is_cpu and tensor.itemsize > 1 and 0 < tensor.nbytes < 1 << 28:
                self._new.add(storage := tensor.untyped_storage())
                torch.zeros(0, dtype=torch.int16).set_(storage).numpy().fill(UNWRITTEN)
            return tensor

        return filled

    def _begin(self, kernel, arguments):
        self._kernel, self._reads, self._writes, self._extents = kernel, [], [], []
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                end = tensor.data_ptr() + last * tensor.itemsize
                is_new = tensor.untyped_storage() in self._new
                self._extents.append((tensor.data_ptr(), end, is_new))

    def _note(self, accesses, program, pointers, mask):
        """Record an access, and return whether it is to a tensor that `empty` made."""
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if not addresses.size:
            return False
        low, high = int(addresses.min()), int(addresses.max())
        for start, end, is_new in self._extents:
            if start <= low and high <= end:
                accesses.append((program, low, high, addresses))
                return is_new
        raise SanitizerError(f"{self._kernel} uses an address outside its tensors")

    def _check_sharing(self):
        if not self._writes:
            return
        numbers = {}

        def flattened(accesses):
            programs = [numbers.setdefault(program, len(numbers)) for program, *_ in accesses]
            addresses = [addresses for *_, addresses in accesses]
            return np.concatenate(addresses), np.repeat(programs, list(map(len, addresses)))

        written, writers = flattened(self._writes)
        order = written.argsort()
        written, writers = written[order], writers[order]
        low, high = int(written[0]), int(written[-1])
        nearby = [read for read in self._reads if read[1] <= high and read[2] >= low]
        used, users = flattened(self._writes + nearby)
        at = written.searchsorted(used).clip(max=len(written) - 1)
        if ((written[at] == used) & (writers[at] != users)).any():
            raise SanitizerError(f"two programs of {self._kernel} share a cell that one writes")


def _is_unwritten(values):
    return values.view(f"u{values.itemsize}") == UNWRITTEN_BY_SIZE.get(values.itemsize, 256)
