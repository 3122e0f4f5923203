"""The mixture of experts, and its router."""

import torch
from torch import Tensor
from torch.nn import functional

from lora.batch import LoraBatch
from lora.layout import Projection
from lora.memory.tiling import tile_height
from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.layers.feed_forward import FeedForward, activate
from worker.layers.linear import Linear, local_bias
from worker.layers.matmul import GroupedMatmul
from worker.layers.norm import Norm
from worker.models.blocks import ExpertsSpec, RouterSpec

TINY = 1e-20  # added to a sum of sigmoids, which may all be 0


class SoftmaxScores:
    def __init__(self, spec: RouterSpec, build: LayerBuilder) -> None:
        self.top_k, self.logits = spec.top_k, Linear(spec.logits, build)

    def __call__(self, x: Tensor, lora: LoraBatch) -> tuple[Tensor, Tensor]:
        return self.logits(x, lora).softmax(1, torch.float32).topk(self.top_k)


class SigmoidScores:
    """As in transformers, the product is in float32, since 16 bits would make many scores tie."""

    def __init__(self, spec: RouterSpec, build: LayerBuilder) -> None:
        assert spec.correction is not None
        (module,), self.spec = spec.logits.modules, spec
        self.weight = build.vector(module, ".weight", spec.logits.input.width)
        self.site, self.correction = build.layout.index((module,)), build.parameter(spec.correction)

    def __call__(self, x: Tensor, lora: LoraBatch) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, functional.linear(x.float(), self.weight)
        lora.adapt(logits, x, self.site)
        scores = logits.sigmoid()
        corrected = scores + self.correction
        if spec.top_groups < spec.groups:
            by_group = corrected.view(len(x), spec.groups, -1)
            merits = by_group.topk(2).values.sum(2)
            worst = merits.topk(spec.groups - spec.top_groups, largest=False).indices
            by_group.scatter_(1, worst[:, :, None].expand(-1, -1, by_group.shape[2]), -torch.inf)
        chosen = corrected.topk(spec.top_k).indices
        return scores.gather(1, chosen).add_(TINY), chosen


class Router:
    def __init__(self, spec: RouterSpec, build: LayerBuilder) -> None:
        self.spec, self.kernels, self.eps = spec, build.kernels, build.spec.final_norm.eps
        self.scores = (SigmoidScores if spec.correction else SoftmaxScores)(spec, build)
        self.expert_gains = build.parameter(spec.expert_gains) if spec.expert_gains else None
        self.norm_weights = None
        if spec.input_scale:
            self.norm_weights = (
                build.parameter(spec.input_scale)[None] / spec.logits.input.width**0.5
            )

    def __call__(self, x: Tensor, lora: LoraBatch) -> tuple[Tensor, Tensor]:
        """Each token's float32 weights, and the experts that they are for, as `[rows, top_k]`."""
        if self.norm_weights is not None:
            x = self.kernels.norm(x, None, self.norm_weights, self.eps)
        weights, chosen = self.scores(x, lora)
        if self.spec.renormalised:
            weights /= weights.sum(1, keepdim=True)
        if self.expert_gains is not None:
            weights *= self.expert_gains[chosen]
        return weights if self.spec.gain == 1 else weights * self.spec.gain, chosen


class ExpertLinear:
    """Like `Linear.local`, for token-expert pairs that are sorted by expert."""

    def __init__(self, projection: Projection, build: LayerBuilder) -> None:
        self.matmul, self.bias = GroupedMatmul(projection, build), local_bias(projection, build)
        self.site = build.layout.index(projection.modules)

    def __call__(
        self, x: Tensor, experts: Tensor, tiles: Tensor, height: int, lora: LoraBatch
    ) -> Tensor:
        y = self.matmul(x, experts, tiles, height)
        if self.bias is not None:
            y += self.bias[experts]
        lora.adapt(y, x, self.site)
        return y


class Experts:
    """A mixture-of-experts block. Every rank holds a tensor-parallel shard of every expert.

    The forward pass expands each token into one row for each chosen expert, sorts those
    token-expert pairs by expert and adapter, runs grouped matmuls, and restores the token order.
    """

    def __init__(self, spec: ExpertsSpec, build: LayerBuilder) -> None:
        self.spec, self.kernels, self.group = spec.experts, build.kernels, build.group
        self.router = Router(spec.router, build)
        self.gate_up = ExpertLinear(spec.experts.gate_up, build)
        self.down = ExpertLinear(spec.experts.down, build)
        self.norm = Norm(spec.norm, build) if spec.norm else None
        self.latent = [Linear(projection, build) for projection in spec.latent]
        self.shared = FeedForward(spec.shared, build) if spec.shared else None
        self.shared_gate = Linear(spec.shared_gate, build) if spec.shared_gate else None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        lora, all_reduce = batch.lora, self.group.all_reduce
        routing, own = self.router(x, lora), self.norm(x, lora) if self.norm else x
        if self.latent:
            into, back = self.latent
            routed = back(all_reduce(self._routed(into(own, lora), *routing, lora)), lora)
            return routed.add_(self.shared(x, batch)) if self.shared else routed
        y = self._routed(own, *routing, lora)
        if self.shared and self.shared_gate:
            y.addcmul_(self.shared.local(x, batch), self.shared_gate(x, lora).sigmoid_())
        elif self.shared:
            y += self.shared.local(x, batch)
        return all_reduce(y)

    def _routed(self, x: Tensor, weights: Tensor, chosen: Tensor, lora: LoraBatch) -> Tensor:
        """This rank's term of the chosen experts' weighted outputs."""
        count, sites = self.spec.down.experts, (self.gate_up.site, self.down.site)
        height = tile_height(chosen.numel(), count)
        experts, order, lora = lora.sort_pairs(chosen, sites, height)
        pairs = experts, lora.pool.kernels.tile_sorted(experts, height, count), height, lora
        gate_up = self.gate_up(x[order // chosen.shape[1]], *pairs)
        outputs = self.down(activate(gate_up, self.spec.activation, self.kernels), *pairs)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*chosen.shape, -1)
        return (by_token * weights[:, :, None].to(x.dtype)).sum(1)
