"""What a forward pass knows of its rows."""

from dataclasses import dataclass

from lora.batch import LoraBatch
from worker.kernels import AttentionMetadata


@dataclass(frozen=True)
class ForwardBatch:
    metadata: AttentionMetadata
    lora: LoraBatch
