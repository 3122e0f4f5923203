"""What every weight format implements, and its lowering to a `QuantizedWeight`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from lora.checkpoint.update_values import Weights
from worker.kernels.quantized import GROUP_ALIGN, QuantizedWeight, pack_codes
from worker.models.scheme import Scheme


class Reader(ABC):
    """One module's quantized weight, which is `[out, in]`.

    A subclass gives slices of its parts, unpacked. Its constructor raises `ValueError` if the
    stored tensors are not those of its format.
    """

    shape: tuple[int, int]
    scheme: Scheme
    global_scale = 1.0  # multiplies every element
    levels: Tensor | None = None  # for `Encoding.TABLE4`
    group_index: Tensor | None = None  # each column's group, if the scheme has `act_order`

    @abstractmethod
    def codes(self, rows: range, cols: range) -> Tensor:
        """uint8 `[rows, cols]`."""

    @abstractmethod
    def scales(self, rows: range, groups: range) -> Tensor:
        """`[groups, rows]`."""

    def zeros(self, rows: range, groups: range) -> Tensor | None:
        """uint8 `[groups, rows]`, if the scheme has zero points."""
        return None

    def load(self, rows: range, cols: range) -> QuantizedWeight:
        """A slice of the weight, still packed. `rows` is clipped to the weight's."""
        scheme, rows = self.scheme, range(self.shape[0])[rows.start : rows.stop]
        stored, size = scheme.groups(cols, self.shape[1])
        codes, groups = self.codes(rows, cols), range(stored[0], stored[-1] + 1)
        repeated = [group - groups.start for group in stored]
        zeros = self.zeros(rows, groups)
        weight = QuantizedWeight(
            scheme.encoding,
            inputs=len(cols),
            group_size=size or GROUP_ALIGN,
            codes=pack_codes(codes, scheme.encoding.bits),
            scales=self.scales(rows, groups).to(scheme.scale_dtype)[repeated].contiguous(),
            row_scales=codes.new_full([len(rows)], self.global_scale, dtype=torch.float32),
            zeros=None if zeros is None else zeros[repeated].contiguous(),
            levels=self.levels,
        )
        if size:
            return weight
        if self.group_index is None:
            index = torch.arange(cols.start, cols.stop, device=codes.device) // scheme.group_size
        else:
            index = self.group_index[cols.start : cols.stop]
        return replace(weight, group_index=(index - groups.start).int())


class BaseWeights(Weights, Protocol):
    """`Weights` that can also be had packed. `read` gives a quantized weight dequantized."""

    @property
    def schemes(self) -> Mapping[str, Scheme]:
        """The scheme of each quantized module, by its name."""

    def read_tower(self, name: str, shape: tuple[int, ...], is_linear: bool) -> Tensor:
        """One of the vision tower's tensors, whole and dequantized."""

    def reader(self, module: str, shape: tuple[int, int], device: torch.device) -> Reader | None:
        """The reader of a module's weight, whose tensors are on `device`, if it is quantized."""
