"""The decoder's kernels in Triton. Base projections are left to cuBLAS."""

from worker.kernels.gpu.attention import attend
from worker.kernels.gpu.rowwise import add_norm, rotate_and_store, silu_mul
from worker.kernels.reference import linear, pack

__all__ = ["add_norm", "attend", "linear", "pack", "rotate_and_store", "silu_mul"]
