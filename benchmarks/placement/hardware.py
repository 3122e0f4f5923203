"""The simulator's cost models. A GPU's is worked out from assumed rates; a CPU's is in `costs`."""

from dataclasses import dataclass, replace
from typing import Protocol

from worker.config import GIB
from worker.messages import BLOCK_TOKENS

RANKS = (8, 16, 32, 64, 128)


class CostModel(Protocol):
    """The seconds that one replica's work takes."""

    @property
    def pages_by_rank(self) -> tuple[int, ...]:
        """An adapter's size in pages, for each LoRA rank in use."""

    @property
    def loads_stall(self) -> bool:
        """Whether a load takes its time from the steps, instead of running beside them."""

    def of_step(self, decoded: int, prompted: int, pages: int, row_pages: int, kv: int) -> float:
        """The time of a step with `decoded` decode tokens and `prompted` prompt tokens.

        `pages` sums the sizes of the batch's distinct adapters. `row_pages` sums, over all tokens,
        the size of each token's adapter. `kv` sums the sequences' context lengths.
        """

    def of_load(self, pages: int, from_host: bool) -> float:
        """The time of a load from host memory, or else from storage."""


@dataclass(frozen=True)
class Gpu:
    """Workload G's floor on an H100. Sizes and rates are those of one GPU of the replica.

    The base products take the longer of reading the weights and multiplying the rows. Each
    sequence's KV and each distinct adapter are read once a step.
    """

    weight_bytes: float  # of bfloat16 weights that a step reads; a row takes as many FLOPs
    kv_bytes: int  # for each token
    rank_bytes: float  # of an adapter on all projections, for each unit of its rank
    file_bytes: float  # the same in the adapter's file, which every GPU's process reads whole
    arena_bytes: int
    host_bytes: int = 64 * GIB  # `--host-cache-memory`
    memory_rate: float = 3.0e12  # bytes a second
    matrix_rate: float = 600e12  # FLOPs a second
    host_rate: float = 25e9  # bytes a second, from pinned host memory
    storage_rate: float = 1e9  # bytes a second for each load, from object storage
    storage_latency_s: float = 0.1
    loads_stall: bool = False

    @property
    def page_bytes(self) -> int:
        return BLOCK_TOKENS * self.kv_bytes

    @property
    def pages_by_rank(self) -> tuple[int, ...]:
        return tuple(round(rank * self.rank_bytes / self.page_bytes) for rank in RANKS)

    def of_step(self, decoded: int, prompted: int, pages: int, row_pages: int, kv: int) -> float:
        base = self.weight_bytes * max(
            1 / self.memory_rate, (decoded + prompted) / self.matrix_rate
        )
        return base + (kv + BLOCK_TOKENS * pages) * self.kv_bytes / self.memory_rate

    def of_load(self, pages: int, from_host: bool) -> float:
        size = pages * self.page_bytes
        file_size = size * self.file_bytes / self.rank_bytes
        fetch = 0 if from_host else self.storage_latency_s + file_size / self.storage_rate
        return fetch + size / self.host_rate

    def pooled(self, count: int) -> "Gpu":
        """`count` replicas that step as one, and whose loads take no time.

        Each still reads its weights, but they divide the rows, KV and adapters evenly.
        """
        return replace(
            self,
            kv_bytes=self.kv_bytes // count,
            rank_bytes=self.rank_bytes / count,
            matrix_rate=self.matrix_rate * count,
            host_rate=float("inf"),
            storage_rate=float("inf"),
            storage_latency_s=0,
        )


LLAMA_8B = Gpu(15.0e9, 128 << 10, 5.243e6, 5.243e6, 50 * GIB)
# On four GPUs. Without `--fully-sharded-loras`, each holds one factor of every pair whole.
LLAMA_70B = Gpu(139.0e9 / 4, (320 << 10) // 4, 13.35e6, 25.89e6, 35 * GIB)
