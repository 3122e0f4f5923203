"""Cutting one rank's share of an adapter into strips, and fitting the strips into pages."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from lora.bind import LoadPlan
from lora.directory import (
    A_STRIPS,
    ADDRESS_UNIT,
    MAX_STRIPS,
    RANK,
    ROW_ALIGN,
    SCALE,
    STRIP_ROWS,
    DirectoryLayout,
)
from lora.files import WEIGHTS


@dataclass
class Strip:
    key: str  # the factor's key in the file
    rows: slice
    cols: slice
    entry: int  # where the directory row holds its address
    stride: int
    size: int
    start: int = 0  # in the adapter's pages, taken end to end


@dataclass(frozen=True)
class Image:
    """One rank's share of an adapter in host memory, ready to be copied into any free pages."""

    pages: Tensor
    row: NDArray[np.int32]  # the directory row, less its addresses
    strip_entries: NDArray[np.int64]
    strip_starts: NDArray[np.int64]
    max_rank: int
    sites: int  # a bit for each site that the adapter changes

    @property
    def nbytes(self) -> int:
        size = self.pages.nbytes
        if self.pages.is_pinned():  # torch rounds pinned blocks up to a power of two
            size = 1 << (size - 1).bit_length()
        return size + self.row.nbytes + 2 * self.strip_starts.nbytes

    def row_at(self, pages: list[int]) -> NDArray[np.int32]:
        """The directory row of this adapter once it lies in `pages`."""
        page_size = self.pages.shape[1]
        page, offset = np.divmod(self.strip_starts, page_size)
        row = self.row.copy()
        row[self.strip_entries] = (np.array(pages)[page] * page_size + offset) // ADDRESS_UNIT
        return row


def count_pages(plan: LoadPlan, layout: DirectoryLayout) -> int:
    """The pages that an adapter takes. Shards are equally wide, so all ranks agree."""
    return _place(list(_strips(plan, layout)), layout.page_size)


def pack(
    folder: Path, plan: LoadPlan, layout: DirectoryLayout, dtype: torch.dtype, pinned: bool = False
) -> Image:
    strips = list(_strips(plan, layout))
    count = _place(strips, layout.page_size)
    pages = torch.zeros(count * layout.page_size, dtype=dtype, pin_memory=pinned)
    row = np.zeros(layout.row_size, np.int32)
    factors, sites = {}, 0
    with safe_open(folder / WEIGHTS, "pt") as weights:
        for index, site in enumerate(layout.sites):
            for target in site.targets:
                if (term := plan.low_rank.get(target.module)) is None:
                    continue
                a, a_gain = _normalised(weights.get_tensor(term.a))
                b, b_gain = _normalised(weights.get_tensor(term.b))
                factors[term.a] = a[:, site.cols.start : site.cols.stop].to(dtype)
                factors[term.b] = torch.cat([b[r.start : r.stop] for r in target.rows]).to(dtype).T
                row[target.entry + RANK] = term.rank
                row.view(np.float32)[target.entry + SCALE] = term.scale * a_gain * b_gain
                sites |= 1 << index
    for strip in strips:
        values = factors[strip.key][strip.rows, strip.cols]
        pages.as_strided(values.shape, (strip.stride, 1), strip.start).copy_(values)
    return Image(
        pages.view(count, -1),
        row,
        np.array([strip.entry for strip in strips]),
        np.array([strip.start for strip in strips]),
        max(term.rank for term in plan.low_rank.values()),
        sites,
    )


def _normalised(factor: Tensor) -> tuple[Tensor, float]:
    """Split off a power of two, exactly, so that no factor is too large or small for float16."""
    factor = factor.float()
    gain = 2.0 ** (math.frexp(factor.abs().max().item())[1] - 1)
    return factor / gain, gain


def _strips(plan: LoadPlan, layout: DirectoryLayout) -> Iterator[Strip]:
    step = layout.strip_width
    for site in layout.sites:
        for target in site.targets:
            if term := plan.low_rank.get(target.module):
                yield from _cut(term.a, term.rank, len(site.cols), step, target.entry + A_STRIPS)
                yield from _cut(term.b, term.rank, target.out_width, step, target.b_strips)


def _cut(key: str, rank: int, width: int, step: int, first_entry: int) -> Iterator[Strip]:
    for col in range(0, width, step):
        stride = _round_up(min(step, width - col), ROW_ALIGN)
        for row in range(0, rank, STRIP_ROWS):
            entry = first_entry + col // step * MAX_STRIPS + row // STRIP_ROWS
            size = _round_up(min(STRIP_ROWS, rank - row) * stride, ADDRESS_UNIT)
            yield Strip(
                key, slice(row, row + STRIP_ROWS), slice(col, col + step), entry, stride, size
            )


def _place(strips: list[Strip], page_size: int) -> int:
    """Give each strip its start by first fit, largest first, and return the page count."""
    used = [0]
    for size, alike in groupby(sorted(strips, key=lambda s: -s.size), key=lambda s: s.size):
        page = 0
        for strip in alike:
            while used[page] + size > page_size:
                page += 1
                if page == len(used):
                    used.append(0)
            strip.start = page * page_size + used[page]
            used[page] += size
    return len(used)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
