"""GatedDeltaNet linear attention: a short causal convolution, then the gated delta rule."""

from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels import Activation, DeltaNetParams
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm
from worker.models.spec import DeltaNetSpec


class GatedDeltaNet:
    """One GatedDeltaNet layer on one rank. Each sequence's recurrent state is in arena pages."""

    def __init__(self, spec: DeltaNetSpec, build: LayerBuilder) -> None:
        self.kernels = build.kernels
        self.inputs, self.out = Linear(spec.inputs, build), Linear(spec.out, build)
        self.norm = Norm(spec.norm, build)
        qkv, *_, per_head = spec.inputs.modules
        taps = build.vector(replace(qkv, name=f"{spec.name}.conv1d.weight"), "", 1, spec.taps)
        self.recurrence = DeltaNetParams(
            taps=taps[:, 0].T.contiguous(),
            decay_rate=build.vector(replace(per_head, name=f"{spec.name}.A_log")).exp(),
            decay_bias=build.vector(replace(per_head, name=f"{spec.name}.dt_bias")),
            key_heads=spec.key_heads.local_units(build.shard),
            key_width=spec.key_heads.unit_width,
            value_width=spec.value_heads.unit_width,
            first_row=build.spec.delta_nets.index(spec) * spec.state_rows(build.shard),
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        projected = self.inputs(x, batch.lora)
        qkv = self.kernels.convolve(projected, self.recurrence, batch.metadata)
        mixed = self.kernels.delta_rule(qkv, projected, self.recurrence, batch.metadata)
        normed = self.norm(mixed.view(-1, self.recurrence.value_width), batch.lora).view_as(mixed)
        gates = projected.narrow(1, qkv.shape[1], mixed.shape[1])
        gated = self.kernels.gate(torch.cat([gates, normed], dim=1), Activation.SILU)
        return self.out(gated, batch.lora)
