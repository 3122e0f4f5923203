"""A tensor-parallel linear layer with LoRA."""

import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.group import TPGroup
from lora.layout import Projection
from worker.layers.builder import LayerBuilder


class Linear:
    """A projection with its adapters. A partial one returns the sum over all ranks."""

    def __init__(self, projection: Projection, build: LayerBuilder) -> None:
        self.kernels, self.site = build.kernels, build.layout.index(projection.modules)
        self.group = build.group if projection.partial else TPGroup()
        self.weight = self.kernels.pack(build.matrix(projection.modules, projection.input))
        self.bias = None
        if projection.modules[0].bias and self.group.shard.rank == 0:  # a sum takes its bias once
            biases = [build.vector(module, ".bias") for module in projection.modules]
            self.bias = torch.cat(biases).to(build.backend.computed)

    def __call__(self, x: Tensor, lora: LoraBatch) -> Tensor:
        y = self.kernels.linear(x, self.weight)
        if self.bias is not None:
            y += self.bias
        lora.adapt(y, x, self.site)
        return self.group.all_reduce(y)
