"""A projection's product with its base weights.

Its modules are fused into one product where they are stored alike. A quantized checkpoint may store
each in its own way, and none is ever converted to match another.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lora.layout import Projection
from worker.kernels.quantized import QuantizedWeight, Weight
from worker.layers.builder import LayerBuilder


class Matmul:
    def __init__(self, projection: Projection, build: LayerBuilder) -> None:
        self.kernels = build.kernels
        parts = build.matrices(projection.modules, projection.input)
        self.weights = [self.kernels.pack(part) for part in parts]

    def __call__(self, x: Tensor) -> Tensor:
        return _joined([self.kernels.linear(x, weight) for weight in self.weights])


class GroupedMatmul:
    """The same for experts. Those that are stored alike form a stack, and nearly always all do."""

    def __init__(self, projection: Projection, build: LayerBuilder) -> None:
        self.kernels = build.kernels
        alike: dict[object, dict[int, list[Weight]]] = defaultdict(dict)
        for expert, modules in enumerate(projection.groups):
            parts = build.matrices(modules, projection.input)
            alike[tuple(map(_layout, parts))][expert] = parts
        # For each stack, its weights, and every expert's index in it or -1.
        self.stacks: list[tuple[list[Any], Tensor]] = []
        for members in alike.values():
            stacked = (_stacked(same) for same in zip(*members.values(), strict=True))
            places = {expert: place for place, expert in enumerate(members)}
            index = build.backend.upload([places.get(e, -1) for e in range(projection.experts)])
            self.stacks.append(([self.kernels.pack(weight) for weight in stacked], index))

    def __call__(self, x: Tensor, experts: Tensor, tiles: Tensor, height: int) -> Tensor:
        """`experts` is each row's expert. The other arguments are those of `grouped_linear`."""

        def product(weights: list[Any], tiles: Tensor) -> Tensor:
            return _joined([self.kernels.grouped_linear(x, own, tiles, height) for own in weights])

        if len(self.stacks) == 1:
            return product(self.stacks[0][0], tiles)
        y, (keys, firsts, counts) = x.new_zeros(()), tiles.T
        for weights, index in self.stacks:
            places = index[keys.clamp(0, len(index) - 1)]
            own_tiles = torch.stack([places.clamp(min=0), firsts, counts * (places >= 0)], dim=1)
            y = product(weights, own_tiles).where(index[experts, None] >= 0, y)
        return y


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _layout(weight: Weight) -> object:
    return weight.shape, weight.dtype if isinstance(weight, Tensor) else weight.layout


def _stacked(experts: tuple[Any, ...]) -> Weight:
    is_plain = isinstance(experts[0], Tensor)
    return torch.stack(experts) if is_plain else QuantizedWeight.stack(experts)
