"""The per-step inputs that every layer receives along with the hidden states."""

from dataclasses import dataclass

from lora.batch import LoraBatch
from worker.kernels import AttentionMetadata


@dataclass(frozen=True)
class ForwardBatch:
    """Each row's sequence, position and pages (`metadata`), and its adapter (`lora`)."""

    metadata: AttentionMetadata
    lora: LoraBatch
