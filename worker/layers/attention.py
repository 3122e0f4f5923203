"""Grouped-query attention over paged KV."""

import torch
from torch import Tensor

from worker.kernels import Activation, RopeParams
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm
from worker.models.spec import AttentionSpec


class Attention:
    """One attention layer on one rank: QKV projection, RoPE, paged attention, output projection."""

    def __init__(self, spec: AttentionSpec, build: LayerBuilder) -> None:
        self.kernels, self.eps, self.scale = build.kernels, build.spec.eps, spec.scale
        self.layer = build.spec.attentions.index(spec)  # this layer's index within a KV page
        self.qkv, self.out = Linear(spec.qkv, build), Linear(spec.out, build)
        self.norm = Norm(spec.norm, build) if spec.norm else None
        self.cos_sin = build.cos_sin(spec.rope)
        self.window = spec.window or build.spec.max_model_len
        self.gated, self.head_dim = spec.gated, build.spec.kv_heads.unit_width
        self.heads = spec.out.input.local_units(build.shard)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        qkv, gates = self.qkv(x, batch.lora), None
        if self.gated:
            q_and_gates, kv = qkv.tensor_split([2 * self.heads * self.head_dim], dim=1)
            q, gates = (
                part.flatten(1)
                for part in q_and_gates.unflatten(1, (-1, 2, self.head_dim)).unbind(2)
            )
            qkv = torch.cat([q, kv], dim=1)
        rope = RopeParams(
            self.cos_sin, self.norm.weights(batch.lora) if self.norm else None, self.eps
        )
        q = self.kernels.rope_and_cache(qkv, rope, batch.metadata, self.layer)
        mixed = self.kernels.attend(q, batch.metadata, self.layer, self.window, self.scale)
        if gates is not None:
            mixed = self.kernels.gate(torch.cat([gates, mixed], dim=1), Activation.SIGMOID)
        return self.out(mixed, batch.lora)
