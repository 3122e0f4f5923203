"""A reader for each format in which quantized weights are published."""

import json
import math
from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from worker.kernels.quantized import Encoding, unpack_codes
from worker.models.quantization import INTEGERS
from worker.models.scheme import Scheme
from worker.weights.module_tensors import ModuleTensors
from worker.weights.reader import Reader
from worker.weights.tensor_files import FLOAT_TYPES

# By a scale's stored type, the type in memory that holds it exactly.
SCALE_DTYPES = {"F32": torch.float32, "F16": torch.float16} | dict.fromkeys(
    ["BF16", "F8_E4M3", "F8_E8M0", "U8"], torch.bfloat16
)
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def find_reader(tensors: ModuleTensors) -> Reader | None:
    """The reader that a module's tensors call for, or `None` if its weight is not quantized."""
    if tensors.dtype("qweight") and (method := tensors.quantization.method) in ("gptq", "awq"):
        return Gptq(tensors) if method == "gptq" else Awq(tensors)
    if tensors.dtype("weight.absmax"):
        return BitsAndBytes(tensors)
    name = "weight_packed" if tensors.dtype("weight_packed") else "weight"
    readers = {"F8_E4M3": Fp8, "I8": Int8, "I32": PackedInt, "U8": Fp4}
    reader = readers.get(tensors.dtype(name) or "")
    return reader(tensors, name) if reader else None


class _BlockScaled(Reader):
    """`[out, in]` codes in the tensor `name`, with a scale for each tensor, row, group or block."""

    def __init__(self, tensors: ModuleTensors, name: str, encoding: Encoding) -> None:
        self._tensors, self._name, self.shape = tensors, name, tensors.shape
        # Despite its name, `weight_scale_inv` multiplies too.
        self._scale = "weight_scale_inv" if tensors.dtype("weight_scale_inv") else "weight_scale"
        place = tensors.expect(self._scale, None, *SCALE_DTYPES)
        self._counts = (*place.shape, 1, 1)[: max(2, len(place.shape))]
        self._block_rows, cols = tensors.block(place.key, self._counts)
        self.scheme = Scheme(encoding, cols, SCALE_DTYPES[place.dtype])

    def codes(self, rows: range, cols: range) -> Tensor:
        return self._tensors.unpack(self._name, self.scheme.encoding.bits, rows, cols)

    def scales(self, rows: range, groups: range) -> Tensor:
        scales = self._by_row(self._scale, rows, groups)
        if self._tensors.dtype(self._scale) in ("U8", "F8_E8M0"):  # only the exponent is stored
            return (scales.view(torch.uint8).short() << 7).view(torch.bfloat16)
        return scales

    def _by_row(self, name: str, rows: range, groups: range) -> Tensor:
        """Read a tensor that has a value for each block, as `[groups, rows]`."""
        size = self._block_rows
        blocks = range(rows.start // size, rows[-1] // size + 1)
        values = self._tensors.read(name, blocks, groups).reshape(len(blocks), len(groups))
        index = torch.arange(rows.start, rows.stop, device=values.device) // size - blocks.start
        return values[index].T


class Fp8(_BlockScaled):
    """transformers' and DeepSeek's `fp8`, and the FP8 of compressed-tensors and of ModelOpt."""

    def __init__(self, tensors: ModuleTensors, name: str) -> None:
        tensors.expect(name, tensors.shape, "F8_E4M3")
        super().__init__(tensors, name, Encoding.FP8)


class Fp4(_BlockScaled):
    """NVFP4 from compressed-tensors or ModelOpt, and MXFP4, which has no global scale."""

    def __init__(self, tensors: ModuleTensors, name: str) -> None:
        tensors.expect(name, (tensors.shape[0], math.ceil(tensors.shape[1] / 2)), "U8")
        super().__init__(tensors, name, Encoding.FP4)
        if tensors.quantization.method == "modelopt":
            self.global_scale = tensors.scalar("weight_scale_2", *FLOAT_TYPES)
        elif tensors.dtype(self._scale) not in ("U8", "F8_E8M0"):
            self.global_scale = 1 / tensors.scalar("weight_global_scale", *FLOAT_TYPES)


class _CompressedInt(_BlockScaled):
    """compressed-tensors' integers. They are signed, unless they are packed into words."""

    def __init__(self, tensors: ModuleTensors, name: str, encoding: Encoding) -> None:
        super().__init__(tensors, name, encoding)
        if (dtype := tensors.dtype("weight_zero_point")) == "I32":  # packed along the outputs
            words = math.ceil(self.shape[0] * encoding.bits / 32)
            tensors.expect("weight_zero_point", (words, self._counts[1]), dtype)
        elif dtype:
            shape = tensors.expect(self._scale, None, *SCALE_DTYPES).shape
            tensors.expect("weight_zero_point", shape, "I8")
        self.scheme = replace(self.scheme, has_zeros=dtype is not None)
        _read_act_order(self, tensors, "weight_g_idx")

    def zeros(self, rows: range, groups: range) -> Tensor | None:
        name, encoding = "weight_zero_point", self.scheme.encoding
        if self._tensors.dtype(name) == "I32":
            return self._tensors.unpack(name, encoding.bits, groups, rows, transposed=True)
        if not self.scheme.has_zeros:
            return None
        return self._by_row(name, rows, groups).view(torch.uint8) + encoding.middle


class Int8(_CompressedInt):
    """compressed-tensors' W8A8."""

    def __init__(self, tensors: ModuleTensors, name: str) -> None:
        tensors.expect(name, tensors.shape, "I8")
        super().__init__(tensors, name, Encoding.INT8)

    def codes(self, rows: range, cols: range) -> Tensor:
        return super().codes(rows, cols) + Encoding.INT8.middle


class PackedInt(_CompressedInt):
    """compressed-tensors' W4A16 and W8A16."""

    def __init__(self, tensors: ModuleTensors, name: str) -> None:
        (outputs, inputs), place = tensors.shape, tensors.expect(name, None, "I32")
        bits = 8 if place.shape[-1:] == (math.ceil(inputs / 4),) else 4
        place.check_shape((outputs, math.ceil(inputs * bits / 32)))
        super().__init__(tensors, name, INTEGERS[bits])


class _Transposed(Reader):
    """What GPTQ and AWQ share: `[groups, out]` scales, and zero points packed along the outputs."""

    order: list[int] | None = None

    def __init__(self, tensors: ModuleTensors, bits: int) -> None:
        self._tensors, self.shape = tensors, tensors.shape
        place = tensors.expect("scales", None, "F32", "F16", "BF16")
        _, size = tensors.block(place.key, place.shape[::-1])
        place.check_shape((place.shape[0], self.shape[0]))
        tensors.expect("qzeros", (place.shape[0], math.ceil(self.shape[0] * bits / 32)), "I32")
        self.scheme = Scheme(INTEGERS[bits], size, SCALE_DTYPES[place.dtype], has_zeros=True)

    def scales(self, rows: range, groups: range) -> Tensor:
        return self._tensors.read("scales", groups, rows)

    def zeros(self, rows: range, groups: range) -> Tensor:
        bits = self.scheme.encoding.bits
        minus_one = self._tensors.quantization.zeros_minus_one
        offset = (0x1111_1111 if bits == 4 else 0x0101_0101) if minus_one == "by word" else 0
        zeros = self._tensors.unpack("qzeros", bits, groups, rows, order=self.order, offset=offset)
        return (zeros + 1) & (1 << bits) - 1 if minus_one == "by field" else zeros


class Gptq(_Transposed):
    def __init__(self, tensors: ModuleTensors) -> None:
        (outputs, inputs), place = tensors.shape, tensors.expect("qweight", None, "I32")
        bits = 8 if place.shape[:1] == (math.ceil(inputs / 4),) else 4
        place.check_shape((math.ceil(inputs * bits / 32), outputs))
        super().__init__(tensors, bits)
        _read_act_order(self, tensors, "g_idx")

    def codes(self, rows: range, cols: range) -> Tensor:
        bits = self.scheme.encoding.bits
        return self._tensors.unpack("qweight", bits, rows, cols, transposed=True)


class Awq(_Transposed):
    order = AWQ_ORDER

    def __init__(self, tensors: ModuleTensors) -> None:
        tensors.expect("qweight", (tensors.shape[1], math.ceil(tensors.shape[0] / 8)), "I32")
        super().__init__(tensors, 4)

    def codes(self, rows: range, cols: range) -> Tensor:
        return self._tensors.unpack("qweight", 4, cols, rows, order=self.order).T


def _read_act_order(reader: Reader, tensors: ModuleTensors, name: str) -> None:
    """Give `reader` its columns' groups from the tensor `name`, if they are not consecutive."""
    if not tensors.dtype(name):
        return
    inputs, size = reader.shape[1], reader.scheme.group_size
    key, index = tensors.expect(name, (inputs,), "I32", "I64").key, tensors.read(name).long()
    if index.min() < 0 or index.max() * size >= inputs:
        raise ValueError(f"{key} names a group that has no scale")
    if not torch.equal(index, torch.arange(inputs, device=index.device) // size):
        reader.group_index, reader.scheme = index, replace(reader.scheme, act_order=True)


class FlatBlocks(Reader):
    """bitsandbytes' blocks, which run over the flattened weight, and so may span two rows."""

    def __init__(self, shape: tuple[int, int], block: int) -> None:
        self.shape, self.block = shape, block
        self.scheme = Scheme(Encoding.TABLE4, math.gcd(block, shape[1]), torch.float32)

    @abstractmethod
    def absmax(self, blocks: range) -> Tensor:
        """The scales of some blocks."""

    def scales(self, rows: range, groups: range) -> Tensor:
        size, inputs = self.scheme.group_size, self.shape[1]
        absmax = self.absmax(blocks := self.blocks_of(rows))
        down, across = (torch.arange(r.start, r.stop, device=absmax.device) for r in (rows, groups))
        return absmax[(down * inputs + across[:, None] * size) // self.block - blocks.start]

    def blocks_of(self, rows: range) -> range:
        start, stop = rows.start * self.shape[1], rows.stop * self.shape[1]
        return range(start // self.block, math.ceil(stop / self.block))


class BitsAndBytes(FlatBlocks):
    """bitsandbytes' NF4 and FP4, which differ only in their stored levels."""

    def __init__(self, tensors: ModuleTensors) -> None:
        self._tensors, count = tensors, math.prod(tensors.shape)
        names = [f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
        name = next(filter(tensors.dtype, names), names[0])
        key = tensors.expect(name, None, "U8").key
        try:
            state = json.loads(bytes(tensors.read(name).tolist()))
            shape, block = tuple(state["shape"]), int(state["blocksize"])
            self._nested = "nested_offset" in state and int(state["nested_blocksize"])
            self._offset = float(state.get("nested_offset", 0))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{key} is malformed: {error!r}") from error
        if shape != tensors.shape:
            raise ValueError(f"{key} has shape {shape}; config.json implies {tensors.shape}")
        super().__init__(tensors.shape, block)
        # With `bnb_4bit_quant_storage`, the bytes are typed as floats.
        sizes = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}
        self._per_word = 2 * sizes[tensors.expect("weight", None, *sizes).dtype]
        tensors.expect("weight", (math.ceil(count / self._per_word), 1), *sizes)
        blocks = math.ceil(count / block)
        tensors.expect("weight.absmax", (blocks,), "U8" if self._nested else "F32")
        if self._nested:
            tensors.expect("weight.nested_absmax", (math.ceil(blocks / self._nested),), "F32")
            tensors.expect("weight.nested_quant_map", (256,), "F32")
        tensors.expect("weight.quant_map", (16,), "F32")
        self.levels = tensors.read("weight.quant_map").clone()

    def codes(self, rows: range, cols: range) -> Tensor:
        inputs, per_word = self.shape[1], self._per_word
        words = range(rows.start * inputs // per_word, math.ceil(rows.stop * inputs / per_word))
        pairs = self._tensors.read("weight", words).flatten().view(torch.uint8)
        codes = unpack_codes(pairs << 4 | pairs >> 4, 4)  # the first code is in the high bits
        codes = codes.narrow(0, rows.start * inputs % per_word, len(rows) * inputs)
        return codes.view(len(rows), inputs)[:, cols.start : cols.stop]

    def absmax(self, blocks: range) -> Tensor:
        absmax = self._tensors.read("weight.absmax", blocks)
        if not self._nested:
            return absmax
        outer = torch.arange(blocks.start, blocks.stop, device=absmax.device) // self._nested
        levels = self._tensors.read("weight.nested_quant_map")[absmax.int()]
        return levels * self._tensors.read("weight.nested_absmax")[outer] + self._offset
