"""Multimodal RoPE, in which some frequencies turn by an image token's row or column."""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from worker.layers.batch import ForwardBatch
from worker.layers.builder import LayerBuilder
from worker.models.blocks import RopeSpec


class MRope:
    """Gathers each row's cosines and sines once a step, so that the kernels see a plain table."""

    def __init__(self, axes: tuple[int, ...], build: LayerBuilder) -> None:
        (rope,) = set(build.spec.parts(RopeSpec))
        self.cos_sin, self.axes = build.cos_sin(rope), build.backend.upload(axes * 2, torch.int64)

    def __call__(self, batch: ForwardBatch) -> ForwardBatch:
        rows = batch.metadata[0]
        by_axis = pad(rows.grid_places, (1, 0)) + rows.rope_positions[:, None]
        cos_sin = self.cos_sin.gather(0, by_axis[:, self.axes].long())
        own = torch.arange(len(cos_sin), dtype=torch.int32, device=cos_sin.device)
        metadata = tuple(replace(group, rope_positions=own) for group in batch.metadata)
        return replace(batch, metadata=metadata, cos_sin=cos_sin)
