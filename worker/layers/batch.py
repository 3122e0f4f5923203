"""The per-step inputs that every layer receives along with the hidden states."""

from dataclasses import dataclass

from torch import Tensor

from lora.batch import LoraBatch
from worker.kernels import AttentionMetadata


@dataclass(frozen=True)
class ForwardBatch:
    """Each row's sequence, position and pages (`metadata`), and its adapter (`lora`)."""

    metadata: tuple[AttentionMetadata, ...]  # by KV group; they differ only in the KV cache
    lora: LoraBatch
    layer_inputs: Tensor | None = None  # [rows, layers, features], if the model has them
    cos_sin: Tensor | None = None  # with M-RoPE, a RoPE table that has a row for each of these rows
