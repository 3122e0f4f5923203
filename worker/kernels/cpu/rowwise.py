"""RMS norm and gated activations on the CPU.

A single row runs on the calling thread, because it takes less time than waking the others.
"""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from lora.kernels.simd.jit import ABSENT, Array, as_array, as_tensor, inline, serial, threaded
from lora.kernels.simd.vectors import from_bits
from worker.kernels import Activation

f32 = np.float32
GELU, SIGMOID = int(Activation.GELU), int(Activation.SIGMOID)


def norm(x: Tensor, residual: Tensor | None, weights: Tensor, eps: float) -> Tensor:
    rows = as_array(x)
    out, sums = np.empty(rows.shape, f32), ABSENT if residual is None else as_array(residual)
    _norm(len(rows), out, rows, sums, as_array(weights), eps)
    return as_tensor(out)


def gate(gates_and_values: Tensor, activation: Activation) -> Tensor:
    rows = as_array(gates_and_values)
    out = np.empty((len(rows), rows.shape[1] // 2), f32)
    _gate(len(rows), out, rows, int(activation))
    return as_tensor(out)


@inline
def exp(x: np.float32) -> np.float32:
    """Return e^x for x <= 0, to float32 accuracy. Unlike libm's `exp`, this can be vectorised."""
    x = max(x, f32(-87))
    whole = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - whole * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(series * from_bits(np.int32((np.int32(whole) + 127) << 23)))


@inline
def rms_norm(out: Array, x: Array, weight: Array, eps: float) -> None:
    squares = f32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    gain = f32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * gain * weight[i]


@inline
def sigmoid(x: np.float32) -> np.float32:
    decay = exp(-abs(x))
    return f32((f32(1) if x >= 0 else decay) / (f32(1) + decay))


@threaded
def _norm(rows: int, *arguments: Any) -> None:
    if rows == 1:
        _norm_row(0, *arguments)
    else:
        for row in prange(rows):
            _norm_row(np.int64(row), *arguments)


@serial
def _norm_row(row: int, out: Array, x: Array, residual: Array, weights: Array, eps: float) -> None:
    values = x[row]
    if len(residual):
        for i in range(x.shape[1]):
            residual[row, i] += values[i]
        values = residual[row]
    rms_norm(out[row], values, weights[row * len(weights) // len(x)], eps)


@threaded
def _gate(rows: int, *arguments: Any) -> None:
    if rows == 1:
        _gate_row(0, *arguments)
    else:
        for row in prange(rows):
            _gate_row(np.int64(row), *arguments)


@serial
def _gate_row(row: int, out: Array, x: Array, activation: int) -> None:
    width = out.shape[1]
    gates, values, result = x[row, :width], x[row, width:], out[row]
    for i in range(width):
        g = gates[i]
        # GELU's tanh approximation equals `g * sigmoid(gelu_input)`.
        gelu_input = f32(1.5957691216057308) * (g + f32(0.044715) * g * g * g)
        factor = sigmoid(gelu_input if activation == GELU else g)
        result[i] = (factor if activation == SIGMOID else factor * g) * values[i]
