"""Multi-head latent attention (MLA), in its absorbed form.

The cache holds each token's latent and rotary key, and no key or value is ever expanded from them.
Instead each head's query is multiplied by that head's key rows of `kv_b_proj`, and the latent that
it attends to by its value rows. An adapter's update of `kv_b_proj` is absorbed in the same way.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora.batch import LoraBatch
from lora.memory.tiling import tile_height
from worker.kernels import AttentionParams, RopeParams
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm
from worker.models.blocks import LatentAttentionSpec


class AbsorbedProjection:
    """`kv_b_proj` on one rank. Tensors are `[rows, heads, features]`."""

    def __init__(self, spec: LatentAttentionSpec, build: LayerBuilder) -> None:
        self.kernels, self.site = build.kernels, build.layout.index(spec.kv_up.modules)
        (module,), self.heads = spec.kv_up.modules, spec.out.input.local_units(build.shard)
        weight = build.table(module, spec.kv_up.input).unflatten(0, (self.heads, -1))
        self.key_width = weight.shape[1] - spec.out.input.unit_width
        keys, values = weight.tensor_split([self.key_width], dim=1)
        self.keys = self.kernels.pack(keys.mT.contiguous())
        self.values = self.kernels.pack(values.contiguous())
        self.indices = torch.arange(self.heads, device=build.backend.device)

    def tiles(self, rows: int, lora: LoraBatch) -> Tensor:
        """The products treat each head as an expert that gets every row."""
        heads, height = self.indices[:, None].expand(-1, rows), tile_height(rows)
        return lora.pool.kernels.tile_sorted(heads.contiguous().view(-1), height, self.heads)

    def into_latent(self, q: Tensor, tiles: Tensor, lora: LoraBatch) -> Tensor:
        # An adapter's shift of the keys adds the same to all of a query's scores, so it cancels.
        if terms := lora.affine_terms(self.site):
            scale = terms[0].unflatten(1, (self.heads, -1))[:, :, : self.key_width]
            q = (q * scale).to(q.dtype)
        return self._product(q, self.keys, tiles, lora, first=0, transposed=True)

    def into_values(self, latent: Tensor, tiles: Tensor, lora: LoraBatch) -> Tensor:
        y = self._product(latent, self.values, tiles, lora, self.key_width, transposed=False)
        if terms := lora.affine_terms(self.site):
            scale, shift = (t.unflatten(1, (self.heads, -1))[:, :, self.key_width :] for t in terms)
            y.mul_(scale).add_(shift)
        return y

    def _product(
        self,
        x: Tensor,
        weight: object,
        tiles: Tensor,
        lora: LoraBatch,
        first: int,
        transposed: bool,
    ) -> Tensor:
        rows, by_head = len(x), x.transpose(0, 1).contiguous()
        y = self.kernels.grouped_linear(by_head.flatten(0, 1), weight, tiles, tile_height(rows))
        y = y.view(self.heads, rows, -1)
        lora.adapt_heads(y, by_head, self.site, first, transposed)
        return y.transpose(0, 1)


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, build: LayerBuilder) -> None:
        self.kernels, self.interleaved = build.kernels, spec.interleaved
        self.down, self.out = Linear(spec.down, build), Linear(spec.out, build)
        self.q_norm = Norm(spec.q_norm, build) if spec.q_norm else None
        self.q_up = Linear(spec.q_up, build) if spec.q_up else None
        self.kv_norm, self.kv_up = Norm(spec.kv_norm, build), AbsorbedProjection(spec, build)
        self.latent, self.rotary = (axis.width for axis in spec.down.modules[1].outputs)
        self.padding = spec.cache.heads.width - self.latent - self.rotary
        self.rope = RopeParams(build.cos_sin(spec.rope), None, 0.0)
        self.kv_group, layer = build.kv_layout.place(spec.cache)
        window = build.spec.max_model_len
        self.params = AttentionParams(layer, window, spec.scale, value_start=self.rotary)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        lora, metadata, rows = batch.lora, batch.metadata[self.kv_group], len(x)
        down, kv_up = self.down(x, lora), self.kv_up
        q, latent, k_rotary = down.tensor_split([-self.latent - self.rotary, -self.rotary], dim=1)
        if self.q_norm and self.q_up:
            q = self.q_up(self.q_norm(q.contiguous(), lora), lora)
        q_plain, q_rotary = q.unflatten(1, (kv_up.heads, -1)).tensor_split([-self.rotary], dim=2)
        tiles, latent = kv_up.tiles(rows, lora), self.kv_norm(latent.contiguous(), lora)
        # As for any layer with one KV head: the query heads, and then the key.
        latents = torch.cat([kv_up.into_latent(q_plain, tiles, lora), latent[:, None]], dim=1)
        rotary = torch.cat([q_rotary, k_rotary[:, None]], dim=1)
        halves = (rotary[:, :, ::2], rotary[:, :, 1::2]) if self.interleaved else (rotary,)
        qk = torch.cat([*halves, latents], dim=2)
        qk = pad(qk, (0, self.padding)) if self.padding else qk
        q = self.kernels.rope_and_cache(qk.flatten(1), self.rope, metadata, self.params.layer)
        mixed = self.kernels.attend(q, metadata, self.params).view(rows, kv_up.heads, -1)
        values = kv_up.into_values(mixed[:, :, : self.latent], tiles, lora)
        return self.out(values.contiguous().view(rows, -1), lora)
