"""RMS norms, whose weights an adapter may replace."""

from dataclasses import replace

import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.layout import Axis, Rule
from worker.layers.builder import LayerBuilder
from worker.models.blocks import NormSpec, VectorSpec


class Vector:
    def __init__(self, spec: VectorSpec, build: LayerBuilder) -> None:
        self.site = build.layout.index(spec.modules)
        parts = [build.vector(replace(module, name=module.vector_name)) for module in spec.modules]
        self.base = torch.cat(parts)[None]

    def weights(self, lora: LoraBatch) -> Tensor:
        """The values as `[1, width]`, or as `[rows, width]` if an adapter may replace them."""
        return lora.norm_weights(self.base, self.site)


class Norm(Vector):
    def __init__(self, spec: NormSpec, build: LayerBuilder) -> None:
        super().__init__(spec, build)
        self.kernels, self.eps, self.base = build.kernels, spec.eps, self.base + spec.offset

    def __call__(self, x: Tensor, lora: LoraBatch, residual: Tensor | None = None) -> Tensor:
        """Normalize `x`. Given `residual`, add `x` to it in place and normalize the sum instead."""
        return self.kernels.norm(x, residual, self.weights(lora), self.eps)


class ShardedNorm:
    """A norm of each of several groups of features, which are split among the ranks."""

    def __init__(self, spec: NormSpec, build: LayerBuilder) -> None:
        self.norm, self.group = Norm(spec, build), build.group
        self.groups = spec.groups
        self.held = Axis("groups of a norm", spec.groups, rule=Rule.SHARE).take(build.shard)
        self.ones = torch.ones_like(self.norm.base[:, :: len(self.held)])

    def __call__(self, x: Tensor, lora: LoraBatch) -> Tensor:
        norm, sharers = self.norm, self.group.shard.size // self.groups
        if sharers <= 1:
            by_group = x.contiguous().view(-1, self.ones.shape[1])
            normed = norm.kernels.norm(by_group, None, self.ones, norm.eps)
            return normed.view(x.shape).mul_(norm.weights(lora))
        # The mean of the ranks' means is right even if KV heads are repeated: all are, equally.
        means, wide = x.new_zeros((len(x), self.groups), dtype=torch.float32), x.float()
        means[:, self.held.start] = wide.square().mean(1)
        mean = self.group.all_reduce(means)[:, self.held.start, None] / sharers
        return (wide * (mean + norm.eps).rsqrt() * norm.weights(lora)).to(x.dtype)
