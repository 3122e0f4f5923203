"""Numba support for the CPU kernels: decorators, the compile cache, threads and array views.

Importing this module sets Numba's process-wide cache folder and threading layer priority.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
# Passed for an optional matrix instead of None, so that a kernel compiles for only one signature.
ABSENT = np.empty((0, 0), np.float32)

# Prefer OpenMP, whose threads wake fastest, because a step makes hundreds of short parallel calls.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def _cache_folder() -> str:
    """Return a folder for Numba's cache, named by a hash of all the CPU kernels' sources.

    Numba checks only the file that defines a kernel. It would keep using stale code after a change
    to a function or constant that the kernel takes from another file.
    """
    root = Path(__file__).parents[3]
    patterns = (
        "lora/checkpoint/config.py",
        "lora/directory.py",
        "lora/kernels/**/*.py",
        "worker/kernels/**/*.py",
    )
    sources = sorted(
        path
        for p in patterns
        for path in root.glob(p)
        if "gpu" not in path.relative_to(root).as_posix()
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(numba.config.CACHE_DIR or Path(caches, "polyrank"), digest[:16])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # If the folder is not writable, Numba would fall back to one that is not named by the hash.
    return str(folder) if os.access(folder, os.W_OK) else tempfile.mkdtemp(prefix="polyrank-")


numba.config.CACHE_DIR = _cache_folder()

_chosen = numba.config.CPU_FEATURES
FEATURES = (get_host_cpu_features() if _chosen is None else _chosen).split(",")

# The most threads that Numba can run. A kernel's threads take tasks from a shared counter until
# none is left, so the kernel is still correct when fewer run.
THREADS: int = numba.config.NUMBA_NUM_THREADS

# Decorators: `inline` for helpers compiled into their callers, `serial` for single-threaded
# kernels, and `threaded` for kernels that use `prange`.
inline = numba.njit(fastmath=True, error_model="numpy", forceinline=True)
serial = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True)
threaded = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True, parallel=True)

# Numba has no 16-bit floats, so they are passed as integers. The sign tells the two types apart.
_INT_TYPES = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}


def as_array(tensor: Tensor) -> Array:
    """Return a NumPy view of a CPU tensor, with float16 as uint16 and bfloat16 as int16.

    The view is cached on the tensor, because creating it takes as long as a short kernel.
    """
    attributes: dict[str, Array] = vars(tensor)
    if "array" not in attributes:
        int_type = _INT_TYPES.get(tensor.dtype)
        attributes["array"] = (tensor.view(int_type) if int_type else tensor).numpy()
    return attributes["array"]


def as_tensor(array: Array) -> Tensor:
    """Return a tensor that shares the array's memory, with `as_array`'s cache already filled."""
    tensor = torch.from_numpy(array)
    vars(tensor)["array"] = array
    return tensor


def use_threads(count: int) -> None:
    """Run kernels on up to `count` threads, and torch on one so that the pools do not compete."""
    numba.set_num_threads(min(count, THREADS))
    torch.set_num_threads(1)


@serial
def task_counter() -> Array:
    """Return a new counter for `next_task`, to be shared by the threads of one kernel call."""
    return np.zeros(1, np.int64)


@intrinsic
def next_task(_: Any, counter: Any) -> Any:
    """Atomically take the next task number from `counter`, so a slow thread takes fewer tasks."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate
