"""Base projections over weights that are packed once, at load."""

from dataclasses import dataclass
from typing import Any

import torch
from numba import prange
from torch import Tensor

from lora.kernels.microkernel import TILE_ROWS, multiply
from lora.kernels.simd import LANES, Array, as_array, next_task, serial, team, threaded, view

BLOCK_ROWS = 8 * TILE_ROWS  # so many input rows stay in the level 2 cache while weights stream by
TASK_PANELS = 4


@dataclass(frozen=True)
class PackedWeight:
    panels: Array  # [outputs / LANES, inputs, LANES], so that a product reads it front to back
    outputs: int


def pack(weight: Tensor) -> PackedWeight:
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % LANES))
    panels = padded.view(-1, LANES, weight.shape[1]).transpose(1, 2).contiguous()
    return PackedWeight(as_array(panels), len(weight))


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    y = torch.empty(x.shape[0], weight.outputs)
    _linear(*team(), y.numpy(), x.numpy(), weight.panels)
    return y


@threaded
def _linear(threads: int, counter: Array, *arguments: Any) -> None:
    for _ in prange(threads):
        _linear_tasks(counter, *arguments)


@serial
def _linear_tasks(counter: Array, y: Array, x: Array, panels: Array) -> None:
    (rows, depth), outputs = x.shape, y.shape[1]
    across = (len(panels) + TASK_PANELS - 1) // TASK_PANELS
    tasks = across * ((rows + BLOCK_ROWS - 1) // BLOCK_ROWS)
    while True:
        task = next_task(view(counter, 0, 0))
        if task >= tasks:
            return
        row, first = task // across * BLOCK_ROWS, task % across * TASK_PANELS
        inputs, count = view(x, row * depth, depth), min(BLOCK_ROWS, rows - row)
        for panel in range(first, min(first + TASK_PANELS, len(panels))):
            col = panel * LANES
            out, w = view(y, row * outputs + col, outputs), view(panels, col * depth, LANES)
            multiply(out, inputs, w, count, depth, min(LANES, outputs - col), False, 2048)
