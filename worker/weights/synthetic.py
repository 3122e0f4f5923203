"""Random weights and adapters with a real model's shapes, for benchmarks."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora.checkpoint.folder import CONFIG, WEIGHTS
from worker.models.spec import ModelSpec

SPREAD = 0.02  # standard deviation of the random values


class RandomWeights:
    """Implements `Weights` by generating new random values on the device for each read."""

    def __init__(self, device: str) -> None:
        self._device = device

    def stored_name(self, name: str) -> str:
        return name

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        size = [len(range(n)[r.start : r.stop]) for r, n in zip(ranges, shape, strict=False)]
        size += shape[len(ranges) :]
        if name.endswith("norm.weight"):
            return torch.ones(size, device=self._device)
        return torch.randn(size, device=self._device) * SPREAD


def write_random_adapter(
    folder: Path, spec: ModelSpec, rank: int, seed: int, within: str = ""
) -> None:
    """Write a PEFT LoRA adapter for every linear module whose name contains `within`.

    B is random like A, not zero as in PEFT's initialization, so the adapter changes the output.
    """
    generator, tensors, targets = torch.Generator().manual_seed(seed), {}, set()
    for projection in spec.lora_targets.projections:
        for module in (m for m in projection.modules if within in m.name):
            targets.add(module.name.rpartition(".")[2])
            for factor, shape in ("A", (rank, projection.input.width)), ("B", (module.width, rank)):
                values = torch.randn(shape, generator=generator) * SPREAD
                tensors[f"base_model.model.{module.name}.lora_{factor}.weight"] = values.bfloat16()
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    folder.mkdir(parents=True)
    (folder / CONFIG).write_text(json.dumps(config | {"target_modules": sorted(targets)}))
    save_file(tensors, folder / WEIGHTS)
