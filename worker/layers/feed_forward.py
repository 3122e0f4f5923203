"""The MLP, and the activations between its two projections."""

import torch
from torch import Tensor

from worker.kernels import Activation, Kernels
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.linear import Linear
from worker.models.blocks import ClampedSwiGlu, FeedForwardSpec, SquaredRelu


class FeedForward:
    def __init__(self, spec: FeedForwardSpec, build: LayerBuilder) -> None:
        self.kernels, self.activation = build.kernels, spec.activation
        self.gate_up, self.down = Linear(spec.gate_up, build), Linear(spec.down, build)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.down.group.all_reduce(self.local(x, batch))

    def local(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """This rank's term of the output."""
        activated = activate(self.gate_up(x, batch.lora), self.activation, self.kernels)
        return self.down.local(activated, batch.lora)


def activate(
    x: Tensor, activation: Activation | ClampedSwiGlu | SquaredRelu, kernels: Kernels
) -> Tensor:
    """`x` is the first projection's output, and may be overwritten."""
    if isinstance(activation, Activation):
        return kernels.gate(x, activation)
    if isinstance(activation, SquaredRelu):
        return x.relu_().square_()
    gates, values = x.clamp_(max=activation.limit).view(len(x), -1, 2).unbind(2)
    values = values.clamp(min=-activation.limit).add_(1)
    return values.mul_(gates).mul_(torch.sigmoid_(gates * activation.alpha))
