"""How the CPU's kernels are compiled and cached, and how they get their arrays and tasks."""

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
ABSENT = np.empty((0, 0), np.float32)  # in place of a matrix, so that a kernel has one signature

# OpenMP's workers wake fastest, and a step makes hundreds of short parallel calls.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def _cache_folder() -> str:
    """Numba would miss a change in a file that a kernel inlines, so all of them name the folder."""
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
    # Numba's own second choice would be a folder that outlives a change.
    return str(folder) if os.access(folder, os.W_OK) else tempfile.mkdtemp(prefix="polyrank-")


numba.config.CACHE_DIR = _cache_folder()

_chosen = numba.config.CPU_FEATURES
FEATURES = (get_host_cpu_features() if _chosen is None else _chosen).split(",")

# A kernel's threads claim tasks until none is left, so it is no harm if fewer than this run.
THREADS: int = numba.config.NUMBA_NUM_THREADS

inline = numba.njit(fastmath=True, error_model="numpy", forceinline=True)
serial = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True)
threaded = numba.njit(fastmath=True, error_model="numpy", nogil=True, cache=True, parallel=True)

_CARRIERS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}


def as_array(tensor: Tensor) -> Array:
    """The same memory. The tensor keeps it, since converting takes as long as a short kernel."""
    kept: dict[str, Array] = vars(tensor)
    if "array" not in kept:
        carrier = _CARRIERS.get(tensor.dtype)
        kept["array"] = (tensor.view(carrier) if carrier else tensor).numpy()
    return kept["array"]


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    vars(tensor)["array"] = array
    return tensor


def use_threads(count: int) -> None:
    """Give a rank's cores to its kernels. A second pool, torch's, would only fight them."""
    numba.set_num_threads(min(count, THREADS))
    torch.set_num_threads(1)


@serial
def task_counter() -> Array:
    return np.zeros(1, np.int64)


@intrinsic
def next_task(_: Any, counter: Any) -> Any:
    """Claim a number from a shared counter, so that a delayed thread just takes fewer."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate
