"""Random weights and adapters with a real model's shapes, for self-tests and benchmarks."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lora.checkpoint.folder import CONFIG, WEIGHTS
from lora.checkpoint.plan import Factor, LoadPlan, LowRank, ModuleUpdate
from lora.checkpoint.tensors import Tensors
from lora.checkpoint.update_values import UpdateValues
from lora.directory import DirectoryLayout
from lora.layout import Module
from lora.memory.packing import PackedAdapter, pack
from lora.memory.page_plan import PagePlan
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
        values = torch.randn(size, device=self._device)
        # As in a trained GatedDeltaNet, the state is large and decays slowly. Otherwise the
        # self-test would not see a state that is lost.
        if name.endswith("conv1d.weight"):
            return values / 2
        return values * SPREAD - (5 if name.endswith("A_log") else 0)


class _RandomValues(UpdateValues):
    """A tensor's key ends with its shape. Values are as large as the base model's outputs."""

    def __init__(self) -> None:
        def read(key: str) -> Tensor:
            rows, cols = map(int, key.split()[-2:])
            return torch.randn(rows, cols) / math.sqrt(cols)

        super().__init__(Tensors({}, read), RandomWeights("cpu"), torch.device("cpu"))

    def projection_affine(
        self, module: Module, inputs: int, update: ModuleUpdate, rows: range
    ) -> Tensor:
        return self.norm_affine(module, update, rows)

    def norm_affine(self, module: Module, update: ModuleUpdate, rows: range) -> Tensor:
        return torch.randn(2, len(rows)) / 4


def random_adapter(
    layout: DirectoryLayout, modules: list[Module], rank: int, dtype: torch.dtype, affine: bool
) -> PackedAdapter:
    """An adapter in host memory, with random values for `uniform_plan`."""
    return pack(uniform_plan(layout, modules, rank, affine), _RandomValues(), dtype)


def uniform_plan(
    layout: DirectoryLayout, modules: list[Module], rank: int, affine: bool = False
) -> PagePlan:
    """The pages of an adapter with LoRA on `modules`, and with `affine`, a scale and shift too."""
    inputs = {m: site.projection.input.width for site in layout.sites for m, *_ in site.targets}
    updates = {module.name: ModuleUpdate(vector="any" if affine else None) for module in modules}
    for module in (module for module in modules if inputs[module]):  # a norm has no inputs
        a, b = f"{module.name} A {rank} {inputs[module]}", f"{module.name} B {module.width} {rank}"
        updates[module.name].low_rank = LowRank(Factor(a), Factor(b), rank, scale=1)
    return PagePlan(LoadPlan(updates, layout.lora_targets.vocabulary.width), layout)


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
