"""A rank's shapes and memory sizes, computed from the settings and `config.json` alone."""

import math
from dataclasses import replace

import torch

from lora.directory import ADDRESS_UNIT, ROW_ALIGN, STRIP_ROWS, DirectoryLayout
from lora.layout import Axis, Module, Shard
from worker.config import GIB, EngineConfig
from worker.kv_layout import KVLayout
from worker.messages import Capacity, SpeculationCosts
from worker.models import quantization
from worker.models.blocks import RecurrentSpec, RopeSpec
from worker.models.families import read_spec
from worker.models.files import locate
from worker.models.spec import ModelSpec

CPU_ARENA_BYTES = 2 * GIB  # the default on a CPU
DIRECTORY_BYTES = GIB // 2  # budget for the adapter directory, which limits the number of slots
# The rows whose arithmetic takes as long as reading 16-bit weights. The CPU's fits the times
# of steps of up to 8 rows. A GPU's is a quarter of an H100's ratio of arithmetic to bandwidth,
# since each row also reads its context.
CPU_FIXED_ROWS, GPU_FIXED_ROWS = 12, 64
MOE_FIXED_ROWS = 2  # each further row of a small batch reads experts of its own
PIPELINE_GAIN = 0.25  # the estimated share of a GPU's step that the overlap with the host saves


class RankPlan:
    """One rank's dtype, page shape, adapter directory layout and limits. It reads no weights.

    The constructor raises `ValueError` if the model is unsupported or the settings cannot work.
    """

    def __init__(self, config: EngineConfig, rank: int = 0, spec: ModelSpec | None = None) -> None:
        self.config = config
        self.spec = spec = _with_flags(
            spec or read_spec(locate(config.model), config.hf_overrides), config
        )
        self.shard = Shard(rank, config.tensor_parallel_size)
        self.dtype: torch.dtype = getattr(torch, self._dtype_name())
        # Shard the attention heads first, so that the error for a bad TP size names them.
        spec.heads.take(self.shard)
        self.max_model_len = config.max_model_len or spec.max_model_len
        if self.max_model_len > spec.max_model_len:
            raise ValueError(
                f"--max-model-len is {self.max_model_len}, past the model's context of "
                f"{spec.max_model_len}"
            )
        long_after = max(rope.long_after for rope in spec.parts(RopeSpec))
        self.long_rope_after = long_after if long_after < self.max_model_len else 0
        self.kv_layout = KVLayout(spec.caches, self.shard, self.max_model_len)
        self._least_chunk = spec.vision.bidirectional_tokens if spec.vision else 0
        # FP8 is held as bytes, since not every card's Triton has the type.
        self.kv_dtype = torch.uint8 if config.kv_cache_dtype == "fp8" else self.dtype
        self.page_bytes = self.kv_layout.page_elements * self.kv_dtype.itemsize
        self.page_elements = self.page_bytes // self.dtype.itemsize  # of `dtype`, for adapters
        if self.kv_dtype != self.dtype and self.page_elements % (STRIP_ROWS * ROW_ALIGN):
            raise ValueError("--kv-cache-dtype fp8 needs heads whose width is a multiple of 16")
        self.layout = DirectoryLayout(
            spec.lora_targets, self.shard, config.fully_sharded_loras, self.page_elements
        )
        self.state_pages = 0  # pages for each sequence's recurrent state, which is float32
        if mixers := spec.parts(RecurrentSpec):
            page_rows = self.page_bytes // (4 * mixers[0].value_heads.unit_width)
            rows = sum(mixer.state_rows(self.shard) for mixer in mixers)
            self.state_pages = math.ceil(rows / page_rows)
        # Provide a slot for each running sequence and 256 for idle adapters. A model with small
        # pages has many strips and long directory rows, so it may get fewer.
        affordable = max(32, DIRECTORY_BYTES // (4 * self.layout.row_size))
        self.adapter_slots = min(config.max_num_seqs + 256, affordable)

    @property
    def arena_bytes(self) -> int | None:
        """The arena's size, or `None` if it depends on the GPU memory left after the weights."""
        return self.config.cache_memory or (None if self.config.on_gpu else CPU_ARENA_BYTES)

    def known_capacity(self) -> Capacity | None:
        """The capacity, if it is known before the weights are loaded."""
        return self.capacity(self.arena_bytes) if self.arena_bytes else None

    def capacity(self, arena_bytes: int) -> Capacity:
        """The capacity of an arena of this size. Raises `ValueError` if the arena is too small.

        An explicit `max_model_len` must fit. The model's default is reduced to what fits.
        """
        # The adapter directory's int32 addresses limit the arena's size.
        pages = min(arena_bytes // self.page_bytes, 2**31 * ADDRESS_UNIT // self.page_elements)
        capacity, needed = self.capacity_of(pages), self.config.max_model_len or 1
        if (tokens := capacity.room(None)) < needed:
            raise ValueError(
                f"a sequence of {needed} tokens needs "
                f"{capacity.sequence_pages(needed) * self.page_bytes:,} bytes of cache, and there "
                f"are {max(arena_bytes, 0):,}; raise --cache-memory or lower --max-model-len"
            )
        return replace(capacity, max_model_len=tokens)

    def capacity_of(self, pages: int) -> Capacity:
        """The capacity of so many pages, whether or not a sequence fits in them."""
        return Capacity(
            pages,
            self.page_bytes,
            self.max_model_len,
            self.state_pages,
            self.adapter_slots,
            kv_groups=tuple(
                g._replace(image_tokens=self._least_chunk) for g in self.kv_layout.kv_groups
            ),
            long_rope_after=self.long_rope_after,
        )

    @property
    def speculation_costs(self) -> SpeculationCosts | None:
        if self.config.speculation == "off":
            return None
        projections = self.spec.lora_targets.projections
        values = sum(
            module.local_width(self.shard) * len(projection.input.take(self.shard))
            for projection in projections
            for module in projection.modules
        )
        rows: float = (GPU_FIXED_ROWS if self.config.on_gpu else CPU_FIXED_ROWS) * self.layer_bytes
        rows = MOE_FIXED_ROWS if any(p.stacked for p in projections) else rows / (2 * values)
        return SpeculationCosts(
            rows / 2 if self.state_pages else rows,  # a rejection runs the accepted rows again
            self.config.max_decode_rows,
            PIPELINE_GAIN if self.config.is_pipelined else 0,
        )

    @property
    def weight_bytes(self) -> int:
        """The size of this rank's base weights, without small tensors such as norms and biases."""
        spec = self.spec
        tables = {
            name: self._matrix_bytes(Module(name, (spec.vocabulary,)), Axis("features", width))
            for name, width in spec.tables.items()
        }
        if spec.tied and self.config.on_gpu:  # a CPU keeps a repacked copy for the head
            del tables[spec.lora_targets.head]
        return sum(tables.values()) + self.layer_bytes + self.tower_bytes

    @property
    def tower_bytes(self) -> int:
        """The vision tower's part of `weight_bytes`. Only rank 0 has it, and it is never packed."""
        if not self.spec.vision or self.shard.rank:
            return 0
        values = sum(map(math.prod, self.spec.vision.tower_shapes.tensors.values()))
        return values * (self.dtype.itemsize if self.config.on_gpu else 4)

    @property
    def layer_bytes(self) -> int:
        """The part of `weight_bytes` that the layers' projections take."""
        projections = self.spec.lora_targets.projections
        return sum(self._matrix_bytes(module, p.input) for p in projections for module in p.modules)

    def _matrix_bytes(self, module: Module, source: Axis) -> int:
        outputs, cols = module.local_width(self.shard), source.take(self.shard)
        if scheme := self.spec.schemes.get(module.name):
            return scheme.nbytes(outputs, cols, source.width)
        return outputs * len(cols) * self.dtype.itemsize

    def _dtype_name(self) -> str:
        if self.config.dtype != "auto":
            return self.config.dtype
        if not self.config.on_gpu:
            # A CPU only stores float16, and computes in float32. Weights outside float16's range
            # are rare, and `LayerBuilder` detects them as it loads.
            return "float16"
        is_float16 = self.spec.dtype == "float16" and not self.spec.overflows_float16
        return "float16" if is_float16 else "bfloat16"


def _with_flags(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """Apply the flags that change a model. `--quantization` starts from transformers' weights."""
    dtype = getattr(torch, spec.dtype if config.dtype == "auto" else config.dtype)
    chosen = quantization.choose(config.quantization, spec.quantization, dtype)
    spec = spec if chosen == spec.quantization else replace(spec, quantization=chosen)
    return replace(spec, vision=None) if config.language_model_only and spec.vision else spec
