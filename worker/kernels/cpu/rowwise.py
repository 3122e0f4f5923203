"""Norm and activation."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lora.kernels.simd import Array, from_bits, inline, serial, threaded

f32 = np.float32


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    _add_norm(out.numpy(), x.numpy(), residual.numpy(), weight.numpy(), eps)
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    out = torch.empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _silu_mul(out.numpy(), gate_up.numpy())
    return out


@inline
def exp(x: np.float32) -> np.float32:
    """e^x for x <= 0, to float32 accuracy. Unlike libm's, it vectorises."""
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


@serial
def _add_norm(out: Array, x: Array, residual: Array, weight: Array, eps: float) -> None:
    for row in range(len(x)):
        for i in range(x.shape[1]):
            residual[row, i] += x[row, i]
        rms_norm(out[row], residual[row], weight, eps)


@threaded
def _silu_mul(out: Array, gate_up: Array) -> None:
    rows, width = out.shape
    for row in prange(rows):
        gates, ups, result = gate_up[row, :width], gate_up[row, width:], out[row]
        for i in range(width):
            decay = exp(-abs(gates[i]))
            sigmoid = (f32(1) if gates[i] >= 0 else decay) / (f32(1) + decay)
            result[i] = gates[i] * sigmoid * ups[i]
