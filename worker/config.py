"""What an engine is asked to be."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Device = Literal["cpu", "cuda"]
Fetch = Callable[[str], AbstractContextManager[str]]  # lends an adapter's folder as a local one
GIB = 1 << 30


@dataclass(frozen=True)
class EngineConfig:
    """`None` leaves a choice to the device and the model."""

    model: str
    device: Device = "cpu"
    dtype: Dtype = "auto"
    tensor_parallel_size: int = 1
    fully_sharded_loras: bool = False
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_queued_requests: int = 1024
    max_num_batched_tokens: int | None = None
    cache_memory: int | None = None
    host_cache_memory: int | None = None
    gpu_memory_utilization: float = 0.9
    prefix_caching: bool = True
    fetch: Fetch = nullcontext
    # These two let a CPU run the GPU's path, and either run the plain-torch twins.
    kernels: Literal["cpu", "gpu", "reference"] | None = None
    pipelined: bool | None = None  # bucketed decode, each step launched before the last is read

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def token_budget(self) -> int:
        # A CPU reaches its peak rate at a few hundred rows; more would only delay decoding.
        return self.max_num_batched_tokens or (8192 if self.on_gpu else 512)

    @property
    def host_cache_bytes(self) -> int:
        default = 4 * GIB if self.on_gpu else GIB // 2
        return default if self.host_cache_memory is None else self.host_cache_memory
