"""An engine's settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
Device = Literal["cpu", "cuda"]
# Takes an `Adapter.folder`, and gives a local path to its files that is valid within the context.
Fetch = Callable[[str], AbstractContextManager[str]]
GIB = 1 << 30


@dataclass(frozen=True)
class EngineConfig:
    """The settings of one engine, the same on every rank.

    `None` selects a default that depends on the device and the model.
    """

    model: str  # a folder, or a hub id with an optional `@revision`
    device: Device = "cpu"
    dtype: Dtype = "auto"
    tensor_parallel_size: int = 1
    fully_sharded_loras: bool = False
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_queued_requests: int = 1024
    max_num_batched_tokens: int | None = None
    cache_memory: int | None = None  # bytes of each rank's arena
    host_cache_memory: int | None = None  # bytes of each rank's host-memory adapter cache
    gpu_memory_utilization: float = 0.9
    prefix_caching: bool = True
    fetch: Fetch = nullcontext
    # The last two settings are for testing: they let a CPU run the GPU's code path, and let either
    # device run the plain-torch reference kernels.
    kernels: Literal["cpu", "gpu", "reference"] | None = None
    # Use `DecodeGraphs`, and launch each step before the previous one is read back.
    pipelined: bool | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def token_budget(self) -> int:
        """The most tokens that one step may run."""
        # A CPU reaches its peak throughput at a few hundred tokens; more would only delay decodes.
        return self.max_num_batched_tokens or (8192 if self.on_gpu else 512)

    @property
    def host_cache_bytes(self) -> int:
        default = 4 * GIB if self.on_gpu else GIB // 2
        return default if self.host_cache_memory is None else self.host_cache_memory
