"""The decoder's kernels in Numba. Weights and KV may be 16-bit; activations are float32."""

from worker.kernels.cpu.attention import attend, rotate_and_store
from worker.kernels.cpu.matmul import linear, pack
from worker.kernels.cpu.rowwise import add_norm, silu_mul

__all__ = ["add_norm", "attend", "linear", "pack", "rotate_and_store", "silu_mul"]
