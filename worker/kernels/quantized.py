"""The one form in which quantized weights are held in memory, whatever their file format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP_ALIGN = 16  # `QuantizedWeight.group_size` is a multiple of this
WHOLE_ROW = 1 << 30  # A group size that gives each row one scale
FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
FP8_MAX = 448.0
_BY_OUTPUT = {"codes": -2, "scales": -1, "zeros": -1, "row_scales": -1}  # The outputs' dimension


class Encoding(IntEnum):
    """What a code stands for, before it is scaled."""

    INT4 = 0  # The code, read unsigned, minus a zero point
    INT8 = 1
    FP4 = 2  # E2M1
    FP8 = 3  # E4M3
    TABLE4 = 4  # One of 16 levels, as in NF4

    @property
    def bits(self) -> int:
        return 8 if self in (Encoding.INT8, Encoding.FP8) else 4

    @property
    def middle(self) -> int:
        """The zero point of symmetric integers."""
        return 1 << self.bits - 1


@dataclass(frozen=True)
class QuantizedWeight:
    """An `[out, in]` matrix whose elements are `value(code) * scale * row scale`.

    A group is the columns that share a scale and a zero point. In a stack of experts, every tensor
    has one more, leading dimension.
    """

    encoding: Encoding
    inputs: int
    group_size: int  # Column `k` is in group `k // group_size`, unless there is a `group_index`
    codes: Tensor  # uint8 [out, bytes]. Of two 4-bit codes in a byte, the low one is first
    scales: Tensor  # [groups, out], in the checkpoint's float type, so that none is rounded
    row_scales: Tensor  # float32 [out]. With these, NVFP4's many scales stay exact in 16 bits
    zeros: Tensor | None = None  # uint8 [groups, out]. By default, `encoding.middle`
    levels: Tensor | None = None  # float32 [16], for `TABLE4`
    group_index: Tensor | None = None  # int32 [in]: each column's group, as with GPTQ's act-order
    exact: bool = True  # If not, a kernel may round the levels and its inputs to 16 bits

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.row_scales.shape, self.inputs

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: value for name, value in values if isinstance(value, Tensor)}

    @property
    def layout(self) -> object:
        """Equal for weights that one kernel launch can read."""
        return self.encoding, self.group_size, len(self.scales), self.scales.dtype, *self.tensors

    def __getitem__(self, expert: int) -> Self:
        return self._mapped(lambda _, tensor: tensor[expert])

    def dense(self) -> Tensor:
        """The dequantized matrix in float32. This is the kernels' plain-torch twin."""
        codes, groups = unpack_codes(self.codes, self.encoding.bits), self.group_index
        codes = codes[:, : self.inputs]
        if groups is None:
            groups = torch.arange(self.inputs, device=codes.device) // self.group_size
        if self.encoding is Encoding.FP8:
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.encoding is Encoding.FP4:
            values = self.row_scales.new_tensor(FP4_LEVELS)[codes.int()]
        elif self.levels is not None:
            values = self.levels[codes.int()]
        else:
            zeros = self.encoding.middle if self.zeros is None else self.zeros[groups].T
            values = codes.float() - zeros
        return values.mul_((self.scales * self.row_scales)[groups].T)

    def bound(self) -> float:
        """An upper bound on the size of the elements."""
        largest = {Encoding.FP4: max(FP4_LEVELS), Encoding.FP8: FP8_MAX, Encoding.TABLE4: 1}
        scale = float((self.scales * self.row_scales).abs().max())
        return scale * largest.get(self.encoding, 1 << self.encoding.bits)

    def can_fuse(self, other: Self) -> bool:
        """Whether `cat` can join the two without changing a value."""
        shared = self.tensors.keys() - _BY_OUTPUT.keys()
        return self.layout == other.layout and all(
            torch.equal(self.tensors[name], other.tensors[name]) for name in shared
        )

    def padded(self, outputs: int) -> Self:
        """This matrix, with rows of zeros added up to `outputs` rows."""

        def extend(name: str, tensor: Tensor) -> Tensor:
            if name not in _BY_OUTPUT:
                return tensor
            return pad(tensor, (0, 0) * ~_BY_OUTPUT[name] + (0, outputs - self.shape[0]))

        return self._mapped(extend)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Join matrices along the outputs."""

        def join(name: str, first: Tensor) -> Tensor:
            tensors = [getattr(part, name) for part in parts]
            return torch.cat(tensors, _BY_OUTPUT[name]) if name in _BY_OUTPUT else first

        return parts[0]._mapped(join)

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        return experts[0]._mapped(lambda name, _: torch.stack([getattr(e, name) for e in experts]))

    def _mapped(self, change: Callable[[str, Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(name, own) for name, own in self.tensors.items()}
        return replace(self, **changed)


Weight = Tensor | QuantizedWeight


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes into bytes along the last dimension."""
    if bits == 8:
        return codes.contiguous()
    pairs = pad(codes, (0, codes.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return (pairs[..., 0] | pairs[..., 1] << 4).contiguous()


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
