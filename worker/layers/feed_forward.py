"""Feed-forward blocks: the gated MLP, and the mixture of experts."""

import torch
from torch import Tensor

from lora.memory.tiling import tile_height
from worker.kernels import Activation
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.matmul import GroupedMatmul
from worker.models.spec import ExpertsSpec, FeedForwardSpec


class FeedForward:
    def __init__(self, spec: FeedForwardSpec, build: LayerBuilder) -> None:
        self.kernels, self.activation = build.kernels, spec.activation
        self.gate_up, self.down = Linear(spec.gate_up, build), Linear(spec.down, build)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        gated = self.kernels.gate(self.gate_up(x, batch.lora), self.activation)
        return self.down(gated, batch.lora)


class Experts:
    """A mixture-of-experts block. Every rank holds a tensor-parallel shard of every expert.

    The forward pass expands each token into one row for each chosen expert, sorts those
    token-expert pairs by expert and adapter, runs grouped matmuls, and restores the token order.
    """

    def __init__(self, spec: ExpertsSpec, build: LayerBuilder) -> None:
        self.spec, self.kernels, self.group = spec, build.kernels, build.group
        self.router = Linear(spec.router, build)
        self.gate_up, self.down = (
            (GroupedMatmul(p, build), build.layout.index(p.modules))
            for p in (spec.gate_up, spec.down)
        )

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        shares, chosen = self.router(x, batch.lora).float().softmax(1).topk(self.spec.top_k)
        if self.spec.renormalised:
            shares /= shares.sum(1, keepdim=True)
        count, sites = self.spec.down.experts, (self.gate_up[1], self.down[1])
        height = tile_height(chosen.numel(), count)
        experts, order, lora = batch.lora.sort_pairs(chosen, sites, height)
        tiles = lora.pool.kernels.tile_sorted(experts, height, count)

        def project(pairs: Tensor, matmul: GroupedMatmul, site: int) -> Tensor:
            y = matmul(pairs, experts, tiles, height)
            lora.adapt(y, pairs, site)
            return y

        gate_up = project(x[order // self.spec.top_k], *self.gate_up)
        outputs = project(self.kernels.gate(gate_up, Activation.SILU), *self.down)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return self.group.all_reduce((by_token * shares[:, :, None].to(x.dtype)).sum(1))
