"""The one decoder, built from a spec for one rank."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from lora.layout import Axis, Module, Projection
from lora.pool import LoraBatch
from worker.backend import Backend
from worker.checkpoint import Weights
from worker.group import Group
from worker.kernels import AttentionBatch, Rotation
from worker.spec import AttentionSpec, FeedForwardSpec, LayerSpec, ModelSpec

logger = logging.getLogger("polyrank")


@dataclass(frozen=True)
class Batch:
    attention: AttentionBatch
    lora: LoraBatch


class Builder:
    """What every layer is built from. It reads this rank's slices onto its device."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, backend: Backend, group: Group, context: int
    ) -> None:
        self.spec, self.weights, self.backend, self.group = spec, weights, backend, group
        self.sites = {projection: site for site, projection in enumerate(spec.projections)}
        angles = torch.outer(torch.arange(context).float(), torch.tensor(spec.rope.frequencies))
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope.amplitude
        self.cos_sin = cos_sin.to(backend.device)

    def matrix(self, modules: tuple[Module, ...], source: Axis) -> Tensor:
        shard, parts = self.group.shard, []
        for module in modules:
            for rows in module.rows(shard):
                shape = module.width, source.width
                part = self.weights.read(f"{module.name}.weight", shape, rows, source.take(shard))
                part = part.to(self.backend.device, self.backend.stored)
                parts += [part, part.new_zeros(len(rows) - len(part), part.shape[1])]
        return torch.cat(parts)

    def vector(self, name: str, width: int, *runs: range) -> Tensor:
        parts = [self.weights.read(name, (width,), run) for run in runs or [range(width)]]
        return torch.cat(parts).to(self.backend.device, self.backend.computed)


class Linear:
    """A projection with its adapters. A partial one returns the sum over all ranks."""

    def __init__(self, projection: Projection, build: Builder) -> None:
        self.kernels, self.site = build.backend.kernels, build.sites[projection]
        self.group = build.group if projection.partial else Group()
        self.weight = self.kernels.pack(build.matrix(projection.modules, projection.input))
        self.bias = None
        if projection.modules[0].bias and self.group.shard.rank == 0:  # a sum takes its bias once
            shard = build.group.shard
            biases = [
                build.vector(f"{m.name}.bias", m.width, *m.rows(shard)) for m in projection.modules
            ]
            self.bias = torch.cat(biases)

    def __call__(self, x: Tensor, lora: LoraBatch) -> Tensor:
        y = self.kernels.linear(x, self.weight)
        if self.bias is not None:
            y += self.bias
        lora.add_to(y, x, self.site)
        return self.group.all_reduce(y)


class AddNorm:
    def __init__(self, name: str, build: Builder) -> None:
        self.kernels, self.eps = build.backend.kernels, build.spec.eps
        self.weight = build.vector(f"{name}.weight", build.spec.hidden.width)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add_norm(x, residual, self.weight, self.eps)


class Attention:
    def __init__(self, spec: AttentionSpec, layer: int, build: Builder) -> None:
        self.kernels, self.layer = build.backend.kernels, layer
        self.qkv, self.out = Linear(spec.qkv, build), Linear(spec.out, build)
        self.window = spec.window or build.spec.context
        width = build.spec.kv_heads.unit_width
        norms = [build.vector(f"{name}.weight", width) for name in spec.qk_norms or ()]
        self.rotation = Rotation(
            build.cos_sin, torch.stack(norms) if norms else None, build.spec.eps
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(x, batch.lora)
        q = self.kernels.rotate_and_store(qkv, self.rotation, batch.attention, self.layer)
        return self.out(
            self.kernels.attend(q, batch.attention, self.layer, self.window), batch.lora
        )


class FeedForward:
    def __init__(self, spec: FeedForwardSpec, build: Builder) -> None:
        self.kernels = build.backend.kernels
        self.gate_up, self.down = Linear(spec.gate_up, build), Linear(spec.down, build)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.kernels.silu_mul(self.gate_up(x, batch.lora)), batch.lora)


class Layer:
    def __init__(self, spec: LayerSpec, index: int, build: Builder) -> None:
        self.mixer_norm = AddNorm(spec.mixer_norm, build)
        self.mixer = Attention(spec.mixer, index, build)
        self.feed_forward_norm = AddNorm(spec.feed_forward_norm, build)
        self.feed_forward = FeedForward(spec.feed_forward, build)

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Each block's output joins the residual in the norm that follows it."""
        x = self.mixer(self.mixer_norm(x, residual), batch)
        return self.feed_forward(self.feed_forward_norm(x, residual), batch)


class Vocabulary:
    """The embedding and the head, each split among the ranks by token."""

    def __init__(self, build: Builder) -> None:
        spec = build.spec
        self.backend, self.group, self.size = build.backend, build.group, spec.vocabulary.width
        self.first = spec.vocabulary.take(build.group.shard).start
        names = [spec.embedding, spec.head]
        if spec.tied:  # a tied checkpoint may hold either tensor, or both
            names = [name for name in names if f"{name}.weight" in build.weights] or names
        tables = [build.matrix((Module(name, (spec.vocabulary,)),), spec.hidden) for name in names]
        self.embedding, self.head = tables[0], self.backend.kernels.pack(tables[-1])

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group.shard.size == 1:
            return self.embedding[tokens].to(self.backend.computed)
        local = tokens - self.first
        held = local.clamp(0, len(self.embedding) - 1)
        rows = self.embedding[held] * (held == local)[:, None]
        return self.group.all_reduce(rows.to(self.backend.computed))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.group.all_gather(self.backend.kernels.linear(hidden, self.head))
        return logits[:, : self.size].float()


class Decoder:
    def __init__(self, build: Builder) -> None:
        self.vocabulary = Vocabulary(build)
        self.layers, count = [], len(build.spec.layers)
        for index, spec in enumerate(build.spec.layers):
            self.layers.append(Layer(spec, index, build))
            if (index + 1) * 5 // count > index * 5 // count:  # after each fifth
                logger.info("Loaded %d of %d layers", index + 1, count)
        self.norm = AddNorm(build.spec.final_norm, build)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The final hidden state of each row."""
        x = self.vocabulary.embed(tokens)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, residual, batch)
        return self.norm(x, residual)
