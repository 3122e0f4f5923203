"""Cutting a batch's rows into tiles that share a matrix: (key, first row, row count)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import NO_ADAPTER
from lora.kernels import SHORT_BATCH


def tile_height(rows: int, experts: int = 1) -> int:
    """Short tiles suit decoding, where few rows share an adapter or an expert."""
    return 16 if rows <= max(SHORT_BATCH, 32 * experts) else 64


def tile_rows(slots: NDArray[np.int32], height: int) -> NDArray[np.int32]:
    """On the host, by slot. Rows with no adapter are left out."""
    rows = np.arange(len(slots))
    starts_run = np.diff(slots, prepend=NO_ADAPTER - 1) != 0
    place_in_run = rows - np.maximum.accumulate(rows * starts_run)
    firsts = rows[place_in_run % height == 0]
    table = np.stack([slots[firsts], firsts, np.diff(firsts, append=len(slots))], axis=1)
    return np.array(table[table[:, 0] != NO_ADAPTER], np.int32)


def tile_sorted(keys: Tensor, height: int, distinct: int) -> Tensor:
    """On the device, by sorted keys of which at most `distinct` differ.

    The table's length does not depend on the keys' values, so nothing is read back. Surplus tiles
    have no rows.
    """
    count = len(keys)
    rows = torch.arange(count + 1, device=keys.device)
    starts_tile = (rows[:-1] - torch.searchsorted(keys, keys)) % height == 0
    most = min(count, count // height + distinct)
    bounds = torch.searchsorted(starts_tile.cumsum(0), rows[: most + 1], right=True)
    firsts = bounds[:-1].clamp(max=count - 1)
    return torch.stack([keys[firsts], firsts, bounds.diff()], dim=1).int()
