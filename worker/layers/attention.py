"""Grouped-query attention over paged KV."""

import torch
from torch import Tensor

from lora.batch import LoraBatch
from worker.kernels import Activation, AttentionParams, RopeParams
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm, ShardedNorm
from worker.models.blocks import AttentionSpec


class Attention:
    """One attention layer on one rank: QKV projection, RoPE, paged attention, output projection."""

    def __init__(self, spec: AttentionSpec, build: LayerBuilder) -> None:
        self.spec, self.kernels, self.cos_sin = spec, build.kernels, build.cos_sin(spec.rope)
        self.qkv, self.out = Linear(spec.qkv, build), Linear(spec.out, build)
        self.head_norm = Norm(spec.head_norm, build) if spec.head_norm else None
        self.whole_norms = [ShardedNorm(norm, build) for norm in spec.whole_norms]
        self.kv_group, layer = build.kv_layout.place(spec.cache)
        self.stored_layer = layer if spec.cache.name == spec.name else None
        bidirectional = build.spec.vision.bidirectional if build.spec.vision else "none"
        self.params = AttentionParams(
            layer,
            window=spec.cache.window or build.spec.max_model_len,
            scale=spec.scale,
            soft_cap=float(spec.soft_cap or 0),
            looks_ahead=bidirectional == "all"
            or (bidirectional == "sliding" and bool(spec.cache.window)),
            sinks=build.parameter(spec.sinks) if spec.sinks else None,
        )
        self.head_dim = spec.cache.heads.unit_width
        self.q_width = len(spec.out.input.take(build.shard))
        self.kv_width = len(spec.cache.heads.take(build.shard))
        self.ones = self.cos_sin.new_ones(1, self.head_dim)
        self.temperatures = build.temperatures(*spec.temperature) if spec.temperature else None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        lora, metadata, norm = batch.lora, batch.metadata[self.kv_group], self.head_norm
        qkv, gates = self.qkv(x, lora), None
        if self.spec.gated:
            q_and_gates, kv = qkv.tensor_split([2 * self.q_width], dim=1)
            q, gates = (
                part.flatten(1)
                for part in q_and_gates.unflatten(1, (-1, 2, self.head_dim)).unbind(2)
            )
            qkv = torch.cat([q, kv], dim=1)
        if self.whole_norms or self.spec.value_norm:
            qkv = self._normalized(qkv, lora)
        cos_sin = self.cos_sin if batch.cos_sin is None else batch.cos_sin
        rope = RopeParams(cos_sin, *((norm.weights(lora), norm.eps) if norm else (None, 0.0)))
        q = self.kernels.rope_and_cache(qkv, rope, metadata, self.stored_layer)
        if self.temperatures is not None:
            q *= self.temperatures[metadata.positions, None, None]
        mixed = self.kernels.attend(q, metadata, self.params)
        if gates is not None:
            mixed = self.kernels.gate(torch.cat([gates, mixed], dim=1), Activation.SIGMOID)
        return self.out(mixed, lora)

    def _normalized(self, qkv: Tensor, lora: LoraBatch) -> Tensor:
        """Apply the norms that `rope_and_cache` does not."""
        q, k, v = qkv.tensor_split([self.q_width, self.q_width + self.kv_width], dim=1)
        v = k if self.spec.keys_as_values else v
        if self.head_norm and self.spec.value_norm:
            heads = v.contiguous().view(-1, self.head_dim)
            v = self.kernels.norm(heads, None, self.ones, self.head_norm.eps).view(v.shape)
        if self.whole_norms:
            q, k = (norm(part, lora) for norm, part in zip(self.whole_norms, (q, k), strict=True))
        return torch.cat([q, k, v], dim=1)
