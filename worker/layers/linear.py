"""A tensor-parallel linear layer with LoRA."""

import torch
from torch import Tensor

from lora.batch import LoraBatch
from lora.group import TPGroup
from lora.layout import Projection
from worker.layers.builder import LayerBuilder
from worker.layers.matmul import Matmul


class Linear:
    """A projection's base matmul, followed by each row's adapter update.

    A row-parallel projection all-reduces its output, adapter update included. Any other
    returns this rank's output features.
    """

    def __init__(self, projection: Projection, build: LayerBuilder) -> None:
        # `site` is the projection's index in the adapter directory's layout.
        self.site = build.layout.index(projection.modules)
        self.group = build.group if projection.row_parallel else TPGroup()
        self.matmul, self.bias = Matmul(projection, build), local_bias(projection, build)
        can_fuse = len(self.matmul.weights) == 1 and not build.layout.fully_sharded
        self.lora_linear = build.backend.lora_linear if can_fuse else None

    def __call__(self, x: Tensor, lora: LoraBatch) -> Tensor:
        return self.group.all_reduce(self.local(x, lora))

    def local(self, x: Tensor, lora: LoraBatch) -> Tensor:
        """The output before any all-reduce."""
        if self.lora_linear and lora.has_low_rank(self.site):
            y = self.lora_linear(x, self.matmul.weights[0], lora.pool.tables[self.site], lora.tiles)
        else:
            lora.add_low_rank(y := self.matmul(x), x, self.site)
        if self.bias is not None:
            y += self.bias
        lora.apply_affine(y, self.site)
        return y


def local_bias(projection: Projection, build: LayerBuilder) -> Tensor | None:
    """This rank's biases, as `[experts, outputs]`."""
    # In a row-parallel layer only rank 0 adds the bias, or the all-reduce would repeat it.
    if not projection.modules[0].bias or (projection.row_parallel and build.shard.rank):
        return None
    biases = torch.cat([build.vector(module, ".bias") for module in projection.modules])
    return biases.view(projection.experts, -1).to(build.backend.compute_dtype)
