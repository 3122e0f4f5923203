"""The mixers with recurrent state, GatedDeltaNet and Mamba2. That state is in arena pages."""

from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels import Activation, RecurrentParams
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm, ShardedNorm, Vector
from worker.models.blocks import DeltaNetSpec, Mamba2Spec, RecurrentSpec


class GatedDeltaNet:
    def __init__(self, spec: DeltaNetSpec, build: LayerBuilder) -> None:
        self.kernels, self.params = build.kernels, _params(spec, build)
        self.inputs, self.out = Linear(spec.inputs, build), Linear(spec.out, build)
        self.norm = Norm(spec.norm, build)
        self.order = build.backend.upload(_by_kind(self.params)) if spec.by_key_head else None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        projected, metadata = self.inputs(x, batch.lora), batch.metadata[0]
        if self.order is not None:
            projected = projected.index_select(1, self.order)
        qkv = self.kernels.convolve(projected, None, self.params, metadata)
        mixed = self.kernels.delta_rule(qkv, projected, self.params, metadata)
        normed = self.norm(mixed.view(-1, self.params.value_width), batch.lora).view_as(mixed)
        gates = projected.narrow(1, qkv.shape[1], mixed.shape[1])
        gated = self.kernels.gate(torch.cat([gates, normed], dim=1), Activation.SILU)
        return self.out(gated, batch.lora)


class Mamba2:
    def __init__(self, spec: Mamba2Spec, build: LayerBuilder) -> None:
        self.kernels, self.width = build.kernels, len(spec.value_heads.take(build.shard))
        self.params = replace(_params(spec, build), first_channel=self.width, is_delta=False)
        self.conv_bias = Vector(spec.conv_bias, build) if spec.conv_bias else None
        self.inputs, self.out = Linear(spec.inputs, build), Linear(spec.out, build)
        self.norm = ShardedNorm(spec.norm, build)
        self.skip = build.parameter(spec.skip).repeat_interleave(self.params.value_width)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        projected, metadata = self.inputs(x, batch.lora), batch.metadata[0]
        bias = self.conv_bias.weights(batch.lora) if self.conv_bias else None
        xbc = self.kernels.convolve(projected, bias, self.params, metadata)
        y = self.kernels.delta_rule(xbc, projected, self.params, metadata)
        y.addcmul_(xbc[:, : self.width], self.skip)
        gated = self.kernels.gate(torch.cat([projected[:, : self.width], y], 1), Activation.SILU)
        return self.out(self.norm(gated, batch.lora), batch.lora)


def _params(spec: RecurrentSpec, build: LayerBuilder) -> RecurrentParams:
    return RecurrentParams(
        taps=build.parameter(spec.conv)[:, 0].T.contiguous(),
        decay_rate=build.parameter(spec.log_rates).exp(),
        decay_bias=build.parameter(spec.step_bias),
        key_heads=spec.key_heads.local_units(build.shard),
        key_width=spec.key_heads.unit_width,
        value_width=spec.value_heads.unit_width,
        first_row=build.spec.parts(RecurrentSpec).index(spec) * spec.state_rows(build.shard),
    )


def _by_kind(params: RecurrentParams) -> list[int]:
    """The columns of a projection that is laid out by key head, in the order q, k, v, z, b, a."""
    group = params.heads // params.key_heads
    keys, values = params.key_width, group * params.value_width
    columns = torch.arange(2 * params.key_heads * (keys + values + group))
    qkvz, ba = columns.tensor_split([-2 * params.heads])
    parts = qkvz.view(params.key_heads, -1).split([keys, keys, values, values], dim=1)
    parts += ba.view(params.key_heads, -1).split(group, dim=1)
    return torch.cat([part.flatten() for part in parts]).tolist()
