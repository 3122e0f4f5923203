"""Random weights and adapters with a real model's shapes, for self-tests and benchmarks."""

import json
import math
import re
from collections.abc import Mapping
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
from worker.kernels.quantized import Encoding
from worker.models.scheme import Scheme
from worker.models.spec import ModelSpec
from worker.weights.at_load import NF4_LEVELS
from worker.weights.reader import Reader

SPREAD = 0.02  # standard deviation of the random values


class RandomWeights:
    """Implements `BaseWeights` by generating new random values on the device for each read."""

    def __init__(self, device: str, schemes: Mapping[str, Scheme] | None = None) -> None:
        self._device, self.schemes = device, schemes or {}

    def reader(self, module: str, shape: tuple[int, int], device: torch.device) -> Reader | None:
        scheme = self.schemes.get(module)
        return _RandomReader(scheme, shape, device) if scheme else None

    def read_tower(self, name: str, shape: tuple[int, ...], is_linear: bool) -> Tensor:
        return self.read(name, shape)

    def stored_name(self, name: str) -> str:
        return name

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        size = [len(range(n)[r.start : r.stop]) for r, n in zip(ranges, shape, strict=False)]
        size += shape[len(ranges) :]
        if re.search(r"norm\w*\.weight$|scal(e|ar)$", name):
            return torch.ones(size, device=self._device)
        values = torch.randn(size, device=self._device)
        # As in a trained GatedDeltaNet, the state is large and decays slowly. Otherwise the
        # self-test would not see a state that is lost.
        if name.endswith("conv1d.weight"):
            return values / 2
        return values * SPREAD - (5 if name.endswith("A_log") else 0)


class _RandomReader(Reader):
    """Random codes, scales and zero points that give values of about `SPREAD`."""

    def __init__(self, scheme: Scheme, shape: tuple[int, int], device: torch.device) -> None:
        self.scheme, self.shape, self._device = scheme, shape, device
        typical = {Encoding.FP4: 3, Encoding.FP8: 100, Encoding.TABLE4: 0.5}
        self.global_scale = SPREAD / typical.get(scheme.encoding, scheme.encoding.middle / 2)
        if scheme.encoding is Encoding.TABLE4:
            self.levels = torch.tensor(NF4_LEVELS, device=device)
        if scheme.act_order:  # the same for every module, as it is for modules that share an input
            order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(0))
            self.group_index = (order // scheme.group_size).to(device)

    def codes(self, rows: range, cols: range) -> Tensor:
        codes = self._below(1 << self.scheme.encoding.bits, len(rows), len(cols))
        is_fp8 = self.scheme.encoding is Encoding.FP8
        return codes.masked_fill_(codes & 127 == 127, 0) if is_fp8 else codes  # those are NaN

    def scales(self, rows: range, groups: range) -> Tensor:
        return torch.rand(len(groups), len(rows), device=self._device) + 0.5

    def zeros(self, rows: range, groups: range) -> Tensor | None:
        zeros = self._below(4, len(groups), len(rows)) + (self.scheme.encoding.middle - 2)
        return zeros if self.scheme.has_zeros else None

    def _below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, dtype=torch.uint8, device=self._device)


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
