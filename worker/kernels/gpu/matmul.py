"""The base model's linear layers on a GPU. A plain dense one is cuBLAS's."""

import triton
import triton.language as tl
from torch import Tensor

from worker.kernels import reference
from worker.kernels.gpu import quantized_matmul
from worker.kernels.quantized import Weight


def linear(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return reference.linear(x, weight)
    return quantized_matmul.linear(x, weight)


def grouped_linear(x: Tensor, weight: Weight, tiles: Tensor, height: int) -> Tensor:
    if not isinstance(weight, Tensor):
        return quantized_matmul.grouped_linear(x, weight, tiles, height)
    _, outputs, inputs = weight.shape
    y, block_outputs = x.new_empty(len(x), outputs), 64 if height == 16 else 128
    _grouped_linear[len(tiles), triton.cdiv(outputs, block_outputs)](
        y, x, weight, tiles, inputs, outputs, block_rows=height, block_outputs=block_outputs,
        block_inputs=128 // x.element_size(),
    )  # fmt: skip
    return y


@triton.jit
def _grouped_linear(
    y: tl.tensor, x: tl.tensor, weight: tl.tensor, tiles: tl.tensor, inputs: tl.constexpr,
    outputs: tl.constexpr, block_rows: tl.constexpr, block_outputs: tl.constexpr,
    block_inputs: tl.constexpr,
) -> None:  # fmt: skip
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 2)
    if count == 0:
        return
    i = tl.arange(0, block_rows)[:, None]
    j = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    rows = (tl.load(tile + 1) + i).to(tl.int64)
    expert = weight + (tl.load(tile).to(tl.int64) * outputs + j[:, None]) * inputs
    total = tl.zeros((block_rows, block_outputs), tl.float32)
    for col in range(0, inputs, block_inputs):
        k = col + tl.arange(0, block_inputs)[None, :]
        x_block = tl.load(x + rows * inputs + k, mask=(i < count) & (k < inputs), other=0)
        weights = tl.load(expert + k, mask=(j[:, None] < outputs) & (k < inputs), other=0)
        total = tl.dot(x_block, tl.trans(weights), total, input_precision="ieee")
    tl.store(y + rows * outputs + j[None, :], total, mask=(i < count) & (j[None, :] < outputs))
