"""Loads one rank's shards of the base weights onto its device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora.group import TPGroup
from lora.layout import Axis, Module
from worker.backend import Backend
from worker.kernels.quantized import QuantizedWeight, Weight
from worker.models.blocks import Parameter, RopeSpec
from worker.rank_plan import RankPlan
from worker.weights.reader import BaseWeights

FLOAT16 = torch.finfo(torch.float16)
# A weight above this can amplify values that are too small for float16 to represent accurately.
LARGEST_SAFE_WEIGHT = 2.0**12


class LayerBuilder:
    """Passed to each layer's constructor, to read this rank's weights and pick its kernels.

    `may_widen` is true when `--dtype auto` chose float16 storage on a CPU. A matrix outside
    float16's range then keeps a wider-range dtype. After loading, `needs_wide_arena` says whether
    KV and adapters must be stored in float32.
    """

    def __init__(
        self, rank_plan: RankPlan, weights: BaseWeights, backend: Backend, group: TPGroup
    ) -> None:
        self.spec, self.layout, self.shard = rank_plan.spec, rank_plan.layout, rank_plan.shard
        self.weights, self.backend, self.group = weights, backend, group
        self.kernels, self.kv_layout = backend.kernels, rank_plan.kv_layout
        self.needs_wide_arena = False
        self.may_widen = (
            rank_plan.config.dtype == "auto" and backend.storage_dtype != backend.compute_dtype
        )
        self._max_model_len, self._long_after = rank_plan.max_model_len, rank_plan.long_rope_after
        self._cos_sin: dict[RopeSpec, Tensor] = {}

    def matrices(self, modules: tuple[Module, ...], source: Axis) -> list[Weight]:
        """This rank's `[out, in]` shard of the modules' weights, in order along the output.

        Neighbours that are stored alike are joined. `source` is the input axis.
        """
        runs: list[list[Any]] = []
        for module in modules:
            for rows in module.rows(self.shard):
                part = self._shard(module, rows, source)
                if runs and _can_fuse(runs[-1][0], part):
                    runs[-1].append(part)
                else:
                    runs.append([part])
        return [self._fused(run) for run in runs]

    def table(self, module: Module, source: Axis) -> Tensor:
        """Like `matrices`, for a module of one output axis. It is never left quantized."""
        (rows,) = module.rows(self.shard)
        return self._joined([self._dense(module, rows, source)])

    def _shard(self, module: Module, rows: range, source: Axis) -> Weight:
        """Rows past the end of a padded axis are zero."""
        shape = module.width, source.width
        if reader := self.weights.reader(module.name, shape, self.backend.device):
            return reader.load(rows, source.take(self.shard)).padded(len(rows))
        return self._dense(module, rows, source)

    def _dense(self, module: Module, rows: range, source: Axis) -> Tensor:
        shape, cols = (module.width, source.width), source.take(self.shard)
        part = self.weights.read(f"{module.name}.weight", shape, rows, cols)
        if not self.may_widen:
            part = part.to(self.backend.device, self.backend.storage_dtype)
        return part if len(part) == len(rows) else pad(part, (0, 0, 0, len(rows) - len(part)))

    def _fused(self, parts: list[Any]) -> Weight:
        if isinstance(parts[0], Tensor):
            return self._joined(parts)
        weight = QuantizedWeight.cat(parts)
        self.needs_wide_arena |= self.may_widen and weight.bound() > LARGEST_SAFE_WEIGHT
        return replace(weight, exact=self.backend.storage_dtype == torch.float32)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return self._narrowed(torch.cat(parts)) if self.may_widen else torch.cat(parts)

    def _narrowed(self, matrix: Tensor) -> Tensor:
        """Convert to float16, unless some row's or column's peak is outside its normal range."""
        sizes = matrix.abs()
        peaks = torch.cat([sizes.amax(0), sizes.amax(1)]).float()
        self.needs_wide_arena |= bool(peaks.max() > LARGEST_SAFE_WEIGHT)
        if ((peaks == 0) | ((peaks >= FLOAT16.tiny) & (peaks <= FLOAT16.max))).all():
            return matrix.half()
        return matrix if matrix.itemsize == 2 else matrix.float()

    def vector(self, module: Module, suffix: str = "", *trailing: int) -> Tensor:
        """This rank's rows, as float32, of a small tensor that is sharded like a module's output.

        The tensor is named `module.name + suffix`, and has the shape `[module.width, *trailing]`.
        """
        name, shape = module.name + suffix, (module.width, *trailing)
        parts = [self.weights.read(name, shape, rows) for rows in module.rows(self.shard)]
        vector = torch.cat(parts).to(self.backend.device, torch.float32)
        if self.may_widen and vector.abs().max() > LARGEST_SAFE_WEIGHT:
            self.needs_wide_arena = True
        return vector

    def parameter(self, parameter: Parameter) -> Tensor:
        return self.vector(parameter.module, "", *parameter.trailing)

    def cos_sin(self, rope: RopeSpec) -> Tensor:
        """The RoPE table, cosines then sines for each position. Layers share it.

        With LongRoPE, the rows for short sequences are followed by those for long ones.
        """

        def angles(count: int, frequencies: tuple[float, ...]) -> Tensor:
            return torch.outer(torch.arange(count).float(), torch.tensor(frequencies))

        if rope not in self._cos_sin:
            last = rope.long_frequencies if self._long_after else ()
            both = angles(self._long_after, rope.frequencies)
            both = torch.cat([both, angles(self._max_model_len, last or rope.frequencies)])
            table = torch.cat([both.cos(), both.sin()], dim=1) * rope.amplitude
            self._cos_sin[rope] = table.to(self.backend.device)
        return self._cos_sin[rope]

    def temperatures(self, beta: float, step: int) -> Tensor:
        """`AttentionSpec.temperature` at each position."""
        positions = torch.arange(self._max_model_len, device=self.backend.device)
        return 1 + beta * torch.log1p(positions // step)


def _can_fuse(a: Weight, b: Weight) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor)
    return a.can_fuse(b)
