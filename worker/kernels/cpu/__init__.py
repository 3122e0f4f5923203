"""`Kernels` in Numba. Weights and the KV cache may be 16-bit; activations are float32."""

from worker.kernels.cpu.attention import attend, rope_and_cache
from worker.kernels.cpu.delta import convolve, delta_rule
from worker.kernels.cpu.lora_matmul import lora_linear
from worker.kernels.cpu.matmul import grouped_linear, linear, pack
from worker.kernels.cpu.rowwise import gate, norm
from worker.kernels.reference import sample

__all__ = [
    "attend", "convolve", "delta_rule", "gate", "grouped_linear", "linear", "lora_linear", "norm",
    "pack", "rope_and_cache", "sample",
]  # fmt: skip
