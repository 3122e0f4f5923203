"""The decoder that serves every model family, built from a `ModelSpec` for one rank."""

import logging

import torch
from torch import Tensor

from worker.layers.attention import Attention
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.feed_forward import Experts, FeedForward
from worker.layers.gated_delta_net import GatedDeltaNet
from worker.layers.norm import Norm
from worker.layers.vocabulary import Vocabulary
from worker.models.spec import AttentionSpec, ExpertsSpec, LayerSpec

logger = logging.getLogger("polyrank")


class Layer:
    """A decoder layer: a mixer (attention or GatedDeltaNet), then a feed-forward block."""

    def __init__(self, spec: LayerSpec, build: LayerBuilder) -> None:
        mixer, ff = spec.mixer, spec.feed_forward
        self.blocks: list[Attention | GatedDeltaNet | Experts | FeedForward] = [
            Attention(mixer, build)
            if isinstance(mixer, AttentionSpec)
            else GatedDeltaNet(mixer, build),
            Experts(ff, build) if isinstance(ff, ExpertsSpec) else FeedForward(ff, build),
        ]
        self.input_norms = Norm(spec.mixer_norm, build), Norm(spec.feed_forward_norm, build)
        self.output_norms = [Norm(norm, build) for norm in spec.output_norms]

    def __call__(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """Return the feed-forward block's output, which is not yet added to `residual`.

        As in vLLM's fused add and norm, each input norm first adds the previous block's output `x`
        to `residual` in place.
        """
        for index, block in enumerate(self.blocks):
            x = block(self.input_norms[index](x, batch.lora, residual), batch)
            if self.output_norms:
                x = self.output_norms[index](x, batch.lora)
        return x


class Decoder:
    """The layers and the final norm. The caller runs `vocabulary` for embeddings and logits."""

    def __init__(self, build: LayerBuilder) -> None:
        self.vocabulary = Vocabulary(build)
        self.layers, count = [], len(build.spec.layers)
        for index, spec in enumerate(build.spec.layers):
            self.layers.append(Layer(spec, build))
            if (index + 1) * 5 // count > index * 5 // count:  # log after each fifth of the layers
                logger.info("Loaded %d of %d layers", index + 1, count)
        self.norm = Norm(build.spec.final_norm, build)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Map `[rows, hidden]` embeddings to final hidden states of the same shape."""
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, batch)
        return self.norm(x, batch.lora, residual)
