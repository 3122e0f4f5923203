"""Per-layer embeddings, which give each layer an input of its own besides the residual."""

import torch
from torch import Tensor

from lora.batch import LoraBatch
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.layers.norm import Norm
from worker.models.blocks import LayerInputSpec, PerLayerInputsSpec


class PerLayerInputs:
    def __init__(self, spec: PerLayerInputsSpec, build: LayerBuilder) -> None:
        self.projection, self.norm = Linear(spec.projection, build), Norm(spec.norm, build)
        self.width = spec.norm.modules[0].width

    def __call__(self, x: Tensor, embeddings: Tensor, lora: LoraBatch) -> Tensor:
        """Combine the tokens' embeddings `x` with their rows of the per-layer table."""
        projected = self.projection(x, lora).mul_(x.shape[1] ** -0.5)
        normed = self.norm(projected.view(-1, self.width), lora).view_as(projected)
        combined = normed.add_(embeddings, alpha=self.width**0.5).mul_(0.5**0.5)
        return combined.view(len(x), -1, self.width)


class LayerInput:
    def __init__(self, spec: LayerInputSpec, build: LayerBuilder) -> None:
        self.kernels, self.index, self.activation = build.kernels, spec.index, spec.activation
        self.gate, self.out = Linear(spec.gate, build), Linear(spec.out, build)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.layer_inputs is not None
        pairs = torch.cat([self.gate(x, batch.lora), batch.layer_inputs[:, self.index]], dim=1)
        return self.out(self.kernels.gate(pairs, self.activation), batch.lora)
