"""The decoder that serves every model family, built from a `ModelSpec` for one rank."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from worker.layers.attention import Attention
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.experts import Experts
from worker.layers.feed_forward import FeedForward
from worker.layers.latent_attention import LatentAttention
from worker.layers.layer_inputs import LayerInput, PerLayerInputs
from worker.layers.mrope import MRope
from worker.layers.norm import Norm
from worker.layers.recurrent import GatedDeltaNet, Mamba2
from worker.layers.vocabulary import Vocabulary
from worker.models import blocks
from worker.models.blocks import BlockSpec, LayerSpec

logger = logging.getLogger("polyrank")

Body = Callable[[Tensor, ForwardBatch], Tensor]  # it returns a new tensor, and leaves its input


class Block:
    """A residual block, which leaves adding its output to the next one."""

    def __init__(self, spec: BlockSpec, build: LayerBuilder) -> None:
        self.body, self.gain = BODIES[type(spec.body)](spec.body, build), spec.gain
        self.norm = Norm(spec.norm, build) if spec.norm else None
        self.output_norm = Norm(spec.output_norm, build) if spec.output_norm else None

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Given `residual`, first add `x` to it in place, as vLLM's fused add and norm does."""
        if self.norm:
            x = self.norm(x, batch.lora, residual)
        elif residual is not None:
            x = residual.add_(x)
        x = self.body(x, batch)
        if self.output_norm:
            x = self.output_norm(x, batch.lora)
        return x if self.gain == 1 else x.mul_(self.gain)


class Parallel:
    def __init__(self, specs: tuple[BlockSpec, ...], build: LayerBuilder) -> None:
        self.first, *self.others = (Block(spec, build) for spec in specs)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return sum((block(x, None, batch) for block in self.others), self.first(x, None, batch))


BODIES: dict[type, Callable[[Any, LayerBuilder], Body]] = {
    blocks.AttentionSpec: Attention,
    blocks.DeltaNetSpec: GatedDeltaNet,
    blocks.ExpertsSpec: Experts,
    blocks.FeedForwardSpec: FeedForward,
    blocks.LatentAttentionSpec: LatentAttention,
    blocks.LayerInputSpec: LayerInput,
    blocks.Mamba2Spec: Mamba2,
    tuple: Parallel,
}


class Layer:
    def __init__(self, spec: LayerSpec, build: LayerBuilder) -> None:
        self.blocks = [Block(block, build) for block in spec.blocks]
        self.scalar = build.parameter(spec.scalar) if spec.scalar else None

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """Return the last block's output, which is not yet added to `residual`."""
        for block in self.blocks:
            x = block(x, residual, batch)
        if self.scalar is not None:
            residual.mul_(self.scalar)
            x.mul_(self.scalar)
        return x


class Decoder:
    """The layers and the final norm. The caller runs `vocabulary` for embeddings and logits."""

    def __init__(self, build: LayerBuilder) -> None:
        self.vocabulary, self.width = Vocabulary(build), build.spec.hidden.width
        self.input_width, own = build.spec.input_width, build.spec.per_layer_inputs
        self.layer_inputs = PerLayerInputs(own, build) if own else None
        vision = build.spec.vision
        self.mrope = MRope(vision.rope_axes, build) if vision and vision.rope_axes else None
        self.deepstack = vision.deepstack if vision else 0
        self.layers, count = [], len(build.spec.layers)
        for index, spec in enumerate(build.spec.layers):
            self.layers.append(Layer(spec, build))
            if (index + 1) * 5 // count > index * 5 // count:  # log after each fifth of the layers
                logger.info("Loaded %d of %d layers", index + 1, count)
        self.norm = Norm(build.spec.final_norm, build)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Map `[rows, input_width]` embeddings to `[rows, hidden]` final hidden states."""
        x, others = x[:, : self.width].contiguous(), x[:, self.width :]
        if self.layer_inputs:
            batch = replace(batch, layer_inputs=self.layer_inputs(x, others, batch.lora))
        if self.mrope:
            batch = self.mrope(batch)
        residual = torch.zeros_like(x)
        for index, layer in enumerate(self.layers):
            x = layer(x, residual, batch)
            if index < self.deepstack:
                x += others.narrow(1, index * self.width, self.width)
        return self.norm(x, batch.lora, residual)
