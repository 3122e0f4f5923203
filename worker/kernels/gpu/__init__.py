"""`Kernels` in Triton."""

from worker.kernels.gpu.attention import attend
from worker.kernels.gpu.delta import convolve, delta_rule
from worker.kernels.gpu.matmul import grouped_linear, linear
from worker.kernels.gpu.rowwise import gate, norm, rope_and_cache
from worker.kernels.gpu.sampling import sample
from worker.kernels.reference import pack

__all__ = [
    "attend", "convolve", "delta_rule", "gate", "grouped_linear", "linear", "norm", "pack",
    "rope_and_cache", "sample",
]  # fmt: skip
