"""Readers that quantize a 16-bit weight as it loads, for `--quantization`."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from lora.checkpoint.update_values import in_blocks
from worker.kernels.quantized import FP8_MAX
from worker.models.quantization import FP8, NF4_BLOCK
from worker.weights.formats import FlatBlocks
from worker.weights.module_tensors import ModuleTensors
from worker.weights.reader import Reader
from worker.weights.tensor_files import FLOAT_TYPES

# From appendix E of the QLoRA paper (Dettmers et al., 2023).
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
NESTED_BLOCK = 256  # the scales that share one, with double quantization
ROWS_AT_ONCE = 256  # bounds the memory of the float32 copies


def quantizer(tensors: ModuleTensors) -> Reader:
    tensors.expect("weight", tensors.shape, *FLOAT_TYPES)
    return ToFp8(tensors) if tensors.quantization.method == "fp8" else ToNf4(tensors)


class ToFp8(Reader):
    """FP8 with a scale for each whole row, so that the values do not depend on the TP size."""

    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors, self.shape, self.scheme = tensors, tensors.shape, FP8

    def codes(self, rows: range, cols: range) -> Tensor:
        parts = []
        for some in in_blocks(rows, ROWS_AT_ONCE):
            weight = _source(self._tensors, some)
            scaled = weight[:, cols.start : cols.stop] / self._row_scales(weight)[:, None]
            parts.append(scaled.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8))
        return torch.cat(parts)

    def scales(self, rows: range, groups: range) -> Tensor:
        weights = (_source(self._tensors, some) for some in in_blocks(rows, ROWS_AT_ONCE))
        return torch.cat([self._row_scales(weight) for weight in weights])[None]

    @staticmethod
    def _row_scales(weight: Tensor) -> Tensor:
        return _nonzero(weight.abs().amax(1) / FP8_MAX)


class ToNf4(FlatBlocks):
    """NF4 with the codes and scales that bitsandbytes gives the whole module."""

    def __init__(self, tensors: ModuleTensors) -> None:
        super().__init__(tensors.shape, NF4_BLOCK)
        self._tensors = tensors
        self.levels = torch.tensor(NF4_LEVELS, device=tensors.device)

    def codes(self, rows: range, cols: range) -> Tensor:
        assert self.levels is not None
        parts, inputs = [], self.shape[1]
        for some in in_blocks(rows, ROWS_AT_ONCE):
            blocks = self._values(span := self.blocks_of(some))
            codes, _ = _quantize(blocks, self.levels)
            first = some.start * inputs - span.start * NF4_BLOCK
            codes = codes.flatten().narrow(0, first, len(some) * inputs).view(len(some), inputs)
            parts.append(codes[:, cols.start : cols.stop].to(torch.uint8))
        return torch.cat(parts)

    def absmax(self, blocks: range) -> Tensor:
        if self._tensors.quantization.double_quant:
            return self._quantized_absmax[blocks.start : blocks.stop]
        return self._exact_absmax(blocks)

    @cached_property
    def _quantized_absmax(self) -> Tensor:
        """Double quantization subtracts the mean of all of a module's scales, so it needs all."""
        exact = self._exact_absmax(self.blocks_of(range(self.shape[0])))
        mean, levels = exact.mean(), _dynamic_levels().to(exact.device)
        centred = pad(exact - mean, (0, -len(exact) % NESTED_BLOCK)).view(-1, NESTED_BLOCK)
        codes, outer = _quantize(centred, levels)
        return (levels[codes] * outer).flatten()[: len(exact)] + mean

    def _exact_absmax(self, blocks: range) -> Tensor:
        step = ROWS_AT_ONCE * self.shape[1] // NF4_BLOCK
        return torch.cat([self._values(some).abs().amax(1) for some in in_blocks(blocks, step)])

    def _values(self, blocks: range) -> Tensor:
        """`[blocks, NF4_BLOCK]` values of the flattened weight. A short last block is padded."""
        start, count, inputs = blocks.start * NF4_BLOCK, len(blocks) * NF4_BLOCK, self.shape[1]
        rows = range(start // inputs, min(self.shape[0], (start + count - 1) // inputs + 1))
        values = _source(self._tensors, rows).flatten()[start % inputs :][:count]
        return pad(values, (0, count - len(values))).view(-1, NF4_BLOCK)


def _quantize(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's nearest level, the lower of two that tie, and each block's scale."""
    absmax, midpoints = blocks.abs().amax(1, keepdim=True), (levels[1:] + levels[:-1]) / 2
    scaled = blocks * (1 / _nonzero(absmax))
    if len(levels) > 16 or not blocks.is_cpu:
        return torch.bucketize(scaled, midpoints, out_int32=True), absmax
    # On a CPU, a comparison with each of a few midpoints is several times faster than a search.
    codes, is_above = torch.zeros_like(scaled), torch.empty_like(scaled)
    for midpoint in midpoints:
        codes += torch.gt(scaled, midpoint, out=is_above)
    return codes.int(), absmax


def _dynamic_levels() -> Tensor:
    """The 256 levels of signed dynamic tree quantization (Dettmers, 2016).

    They span seven decades, each with twice as many levels as the one below.
    """
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    positive = torch.cat([10.0 ** (i - 6) * ((e[:-1] + e[1:]) / 2) for i, e in enumerate(edges)])
    return torch.cat([-positive.flip(0), torch.zeros(1), positive, torch.ones(1)])


def _source(tensors: ModuleTensors, rows: range) -> Tensor:
    return tensors.read("weight", rows).to(tensors.quantization.source_dtype).float()


def _nonzero(scales: Tensor) -> Tensor:
    return scales.clamp(min=torch.finfo(torch.float32).tiny)
