"""What a forward pass knows of its rows."""

from dataclasses import dataclass

from lora.batch import LoraBatch
from worker.kernels import Sequences


@dataclass(frozen=True)
class Batch:
    sequences: Sequences
    lora: LoraBatch
