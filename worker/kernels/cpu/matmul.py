"""Base projections over weights that are packed once, at load."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lora.kernels.microkernel import TILE_ROWS, multiply
from lora.kernels.simd import LANES, Array, as_array, next_task, serial, team, threaded, view

BLOCK_ROWS = 8 * TILE_ROWS  # so many input rows stay in the level 2 cache while weights stream by
TASK_PANELS = 4
PREFETCH = 2048  # elements ahead


@dataclass(frozen=True)
class PackedWeight:
    panels: Array  # [experts, outputs / LANES, inputs, LANES], to be read front to back
    outputs: int


def pack(weight: Tensor) -> PackedWeight:
    outputs, inputs = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.view(-1, outputs, inputs), (0, 0, 0, -outputs % LANES))
    return PackedWeight(as_array(padded.unflatten(1, (-1, LANES)).mT.contiguous()), outputs)


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    return _product(x, weight, _blocks(x.shape[0]))


def grouped_linear(x: Tensor, weight: PackedWeight, tiles: Tensor, height: int) -> Tensor:
    return _product(x, weight, tiles.numpy())


@lru_cache(16)
def _blocks(rows: int) -> Array:
    """All rows as tiles of one expert."""
    tiles = [(0, row, min(BLOCK_ROWS, rows - row)) for row in range(0, rows, BLOCK_ROWS)]
    return np.array(tiles, np.int32)


def _product(x: Tensor, weight: PackedWeight, tiles: Array) -> Tensor:
    y = torch.empty(x.shape[0], weight.outputs)
    _linear(*team(), y.numpy(), x.numpy(), weight.panels, tiles)
    return y


@threaded
def _linear(threads: int, counter: Array, *arguments: Any) -> None:
    for _ in prange(threads):
        _linear_tasks(counter, *arguments)


@serial
def _linear_tasks(counter: Array, y: Array, x: Array, panels: Array, tiles: Array) -> None:
    (_, per_expert, depth, _), outputs = panels.shape, y.shape[1]
    across = (per_expert + TASK_PANELS - 1) // TASK_PANELS
    while True:
        task = next_task(view(counter, 0, 0))
        if task >= across * len(tiles):
            return
        (expert, row, count), first = tiles[task // across], task % across * TASK_PANELS
        inputs = view(x, row * depth, depth)
        for panel in range(first, min(first + TASK_PANELS, per_expert)):
            out = view(y, row * outputs + panel * LANES, outputs)
            w = view(panels, (expert * per_expert + panel) * depth * LANES, LANES)
            multiply(
                out, inputs, w, count, depth, min(LANES, outputs - panel * LANES), False, PREFETCH
            )
