"""How one module's weight is quantized, and what a tensor-parallel rank keeps of its groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from worker.kernels.quantized import GROUP_ALIGN, WHOLE_ROW, Encoding


class Groups(NamedTuple):
    """The groups that are held in memory for some columns of a weight."""

    stored: Sequence[int]  # for each, the checkpoint's group whose scale it has
    size: int | None  # their size, or `None` if each column needs an index to its group


@dataclass(frozen=True)
class Scheme:
    encoding: Encoding
    group_size: int = WHOLE_ROW  # the columns that share a scale
    scale_dtype: torch.dtype = torch.bfloat16
    has_zeros: bool = False  # whether each group has a zero point of its own
    act_order: bool = False  # whether a group's columns are scattered over the row

    def groups(self, cols: range, inputs: int) -> Groups:
        """The groups for `cols`, of a weight with `inputs` columns.

        If `cols` begins inside a group, scales are repeated for smaller groups that fit the cut.
        """
        if self.act_order:
            return Groups(range(math.ceil(inputs / self.group_size)), None)
        touched = range(cols.start // self.group_size, cols[-1] // self.group_size + 1)
        if len(touched) == 1:
            return Groups(touched, WHOLE_ROW)
        if (size := math.gcd(self.group_size, cols.start)) % GROUP_ALIGN:
            return Groups(touched, None)
        return Groups([col // self.group_size for col in cols[::size]], size)

    def nbytes(self, outputs: int, cols: range, inputs: int) -> int:
        """The size in memory of `outputs` rows of `cols`."""
        groups = len(self.groups(cols, inputs).stored)
        codes = math.ceil(len(cols) * self.encoding.bits / 8)
        per_group, row_scale = self.scale_dtype.itemsize + self.has_zeros, 4
        return outputs * (codes + groups * per_group + row_scale)
