"""RMS norm, whose weights an adapter may replace."""

import torch
from torch import Tensor

from lora.batch import LoraBatch
from worker.layers.builder import LayerBuilder
from worker.models.spec import NormSpec


class Norm:
    def __init__(self, spec: NormSpec, build: LayerBuilder) -> None:
        self.kernels, self.eps = build.kernels, build.spec.eps
        self.site = build.layout.index(spec.modules)
        self.base = (
            torch.cat([build.vector(m, ".weight") for m in spec.modules])[None] + spec.offset
        )

    def weights(self, lora: LoraBatch) -> Tensor:
        """The weights as `[1, width]`, or as `[rows, width]` if an adapter may replace them."""
        return lora.norm_weights(self.base, self.site)

    def __call__(self, x: Tensor, lora: LoraBatch, residual: Tensor | None = None) -> Tensor:
        """Normalize `x`. Given `residual`, add `x` to it in place and normalize the sum instead."""
        return self.kernels.norm(x, residual, self.weights(lora), self.eps)
