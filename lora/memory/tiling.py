"""Cutting a batch into tiles: runs of consecutive rows that use the same adapter or expert.

A kernel multiplies all the rows of a tile by one matrix. A table of tiles is int32 `[tiles, 3]`:
the key (such as a slot), the first row, and the row count.
"""

import numpy as np
from numpy.typing import NDArray

from lora.directory import NO_ADAPTER
from lora.kernels import SHORT_BATCH


def tile_height(rows: int, experts: int = 1) -> int:
    """Return the most rows per tile. Short tiles suit decode, where few rows share a matrix."""
    return 16 if rows <= max(SHORT_BATCH, 32 * experts) else 64


def tile_rows(slots: NDArray[np.int32], height: int) -> NDArray[np.int32]:
    """Tile rows by slot on the host, without reordering. Rows with no adapter get no tile."""
    rows = np.arange(len(slots))
    starts_run = np.diff(slots, prepend=NO_ADAPTER - 1) != 0
    place_in_run = rows - np.maximum.accumulate(rows * starts_run)
    firsts = rows[place_in_run % height == 0]
    table = np.stack([slots[firsts], firsts, np.diff(firsts, append=len(slots))], axis=1)
    return np.array(table[table[:, 0] != NO_ADAPTER], np.int32)
