"""An engine's settings."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

Dtype = Literal["auto", "float32", "float16", "bfloat16"]
# The first three quantize at load. The others name a quantized checkpoint's own method, except that
# on a 16-bit checkpoint "bitsandbytes" means "nf4-double".
QuantizationFlag = Literal[
    "nf4", "nf4-double", "fp8", "bitsandbytes", "awq", "compressed-tensors", "gptq", "modelopt"
]
KvCacheDtype = Literal["auto", "fp8"]
Device = Literal["cpu", "cuda"]
Speculation = Literal["auto", "off"]
# Takes an `Adapter.folder`, and gives a local path to its files that is valid within the context.
Fetch = Callable[[str], AbstractContextManager[str]]
GIB = 1 << 30
LARGE_GPU = 70 * GIB
DRAFT_ROWS = 64  # a step with drafts may have this many rows, even if `max_num_seqs` is less


@dataclass(frozen=True)
class EngineConfig:
    """The settings of one engine, the same on every rank.

    `None` selects a default that depends on the device and the model.
    """

    model: str  # a folder, or a hub id with an optional `@revision`
    device: Device = "cpu"
    dtype: Dtype = "auto"
    quantization: QuantizationFlag | None = None
    kv_cache_dtype: KvCacheDtype = "auto"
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
    speculation: Speculation = "auto"
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)  # edits to `config.json`
    language_model_only: bool = False  # load no vision tower
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for the image processor
    encoder_cache_memory: int = GIB // 2  # bytes of images' features, in rank 0's host memory
    enforce_eager: bool = False  # capture no CUDA graphs
    # "reference" runs the plain-torch twins. "gpu" on a CPU, for tests, needs Triton's interpreter.
    kernels: Literal["auto", "cpu", "gpu", "reference"] = "auto"
    fetch: Fetch = nullcontext
    # The bytes of the group's smallest card. Each rank fills this in as it starts.
    gpu_memory: int | None = None
    # The last two settings let a CPU run the GPU's code path, for tests.
    pipelined: bool | None = None  # use graphs, and launch a step before the last one is read back
    self_test: bool | None = None  # check Triton's kernels and a graph at start-up

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def token_budget(self) -> int:
        """The most tokens that one step may run."""
        # A CPU reaches its peak throughput at a few hundred tokens; more would only delay decodes.
        # On a small card, as in vLLM, a larger step's activations would take too much of the arena.
        is_small = self.gpu_memory is not None and self.gpu_memory < LARGE_GPU
        on_gpu = 2048 if is_small else 8192
        return self.max_num_batched_tokens or (on_gpu if self.on_gpu else 512)

    @property
    def max_decode_rows(self) -> int:
        """The most rows that a step samples from: one for each sequence, and each draft token."""
        least = DRAFT_ROWS if self.speculation == "auto" else 0
        return min(max(self.max_num_seqs, least), self.token_budget)

    @property
    def is_pipelined(self) -> bool:
        return self.on_gpu if self.pipelined is None else self.pipelined

    @property
    def host_cache_bytes(self) -> int:
        default = 4 * GIB if self.on_gpu else GIB // 2
        return default if self.host_cache_memory is None else self.host_cache_memory
