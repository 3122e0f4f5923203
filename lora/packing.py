"""Writing one rank's share of an adapter into an image of its pages."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.directory import ADDRESS_UNIT, AFFINE, RANK, SCALE, DirectoryLayout, Site, Target
from lora.lowering import Lowering
from lora.placement import Part, Placement, Table
from lora.plan import LoadPlan, Terms


class Needs(NamedTuple):
    """The work that some adapters ask of a step. The masks have a bit for each site."""

    max_rank: int = 0
    low_rank: int = 0
    affine: int = 0

    def __or__(self, other: "Needs") -> "Needs":
        rank = max(self.max_rank, other.max_rank)
        return Needs(rank, self.low_rank | other.low_rank, self.affine | other.affine)


@dataclass
class Image:
    """An adapter in host memory, ready to be copied into any free pages."""

    pages: Tensor
    row: NDArray[np.int32]  # the directory row, less its addresses
    addresses: NDArray[np.int64]  # [strips, 2]: entry, and start in `pages`
    vocabulary: int
    needs: Needs = field(default_factory=Needs)
    tables: dict[tuple[str, Part], tuple[Table, float]] = field(default_factory=dict)  # with gains
    replaced_tokens: dict[str, Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        size = self.pages.nbytes
        if self.pages.is_pinned():  # torch rounds pinned blocks up to a power of two
            size = 1 << (size - 1).bit_length()
        return size + self.row.nbytes + self.addresses.nbytes

    def row_at(self, pages: list[int]) -> NDArray[np.int32]:
        """The directory row of this adapter once it lies in `pages`."""
        page_size, (entries, starts) = self.pages.shape[1], self.addresses.T
        page, offset = np.divmod(starts, page_size)
        row = self.row.copy()
        row[entries] = (np.array(pages)[page] * page_size + offset) // ADDRESS_UNIT
        return row


def pack(
    plan: LoadPlan,
    values: Lowering,
    layout: DirectoryLayout,
    dtype: torch.dtype,
    pinned: bool = False,
) -> Image:
    packer = _Packer(plan, values, layout, dtype, pinned)
    for index, site in enumerate(layout.sites):
        for target in site.targets:
            if terms := plan.terms.get(target.module.name):
                packer.add_pair(1 << index, site, target, terms)
                packer.add_affine(1 << index, site, target, terms)
    for (name, part), table in packer.placement.tables.items():
        packer.add_table(name, part, table)
    return packer.image


class _Packer:
    def __init__(
        self,
        plan: LoadPlan,
        values: Lowering,
        layout: DirectoryLayout,
        dtype: torch.dtype,
        pinned: bool,
    ) -> None:
        self.plan, self.values, self.layout = plan, values, layout
        self.placement = Placement(plan, layout)
        strips = [(s.entry, s.start) for strips in self.placement.strips.values() for s in strips]
        self.image = Image(
            pages=torch.zeros(
                self.placement.pages, layout.page_size, dtype=dtype, pin_memory=pinned
            ),
            row=np.zeros(layout.row_size, np.int32),
            addresses=np.array(strips, np.int64).reshape(-1, 2),
            vocabulary=plan.vocabulary,
        )

    def add_pair(self, bit: int, site: Site, target: Target, terms: Terms) -> None:
        if (pair := terms.low_rank) is None:
            return
        a, a_gain = normalised(self.values.tensors.factor(pair.a))
        b, b_gain = normalised(self.values.tensors.factor(pair.b))
        self._write(target, "a", a[:, site.cols.start : site.cols.stop])
        self._write(target, "b", torch.cat([b[rows.start : rows.stop] for rows in target.b.rows]).T)
        self.image.row[target.entry + RANK] = pair.rank
        self.image.row.view(np.float32)[target.entry + SCALE] = pair.scale * a_gain * b_gain
        self.image.needs |= Needs(pair.rank, low_rank=bit)

    def add_affine(self, bit: int, site: Site, target: Target, terms: Terms) -> None:
        if not terms.affine:
            return
        module, inputs, runs = target.module, site.projection.input.width, target.affine.rows
        if inputs:
            affine = torch.cat(
                [self.values.projection_affine(module, inputs, terms, r) for r in runs], 1
            )
        else:
            affine = self.values.norm_affine(module, terms, runs[0])
        if site.projection.partial and self.layout.shard.rank:
            affine[1] = 0  # a sum takes its shift once
        self._write(target, "affine", affine)
        self.image.row[target.entry + AFFINE] = 1
        self.image.needs |= Needs(affine=bit)

    def add_table(self, name: str, part: Part, table: Table) -> None:
        terms, surface = self.plan.terms[name], self.layout.surface
        held, gain = slice(table.held.start, table.held.stop), 1.0
        if part == "rows":
            tokens = terms.replaced_tokens
            self.image.replaced_tokens[name] = torch.tensor(tokens, dtype=torch.int32)
            rows = self.values.replaced_rows(terms, tokens[held], table.width)
        elif part == "affine":
            rows = self.values.vocabulary_affine(surface, name, terms, self.plan.vocabulary).T[held]
        else:
            assert terms.low_rank is not None
            whole, gain = normalised(self.values.tensors.factor(getattr(terms.low_rank, part)))
            rows = (whole.T if (name, part) == (surface.embedding, "a") else whole)[held]
            gain *= terms.low_rank.scale if part == "b" else 1
        for page, some in zip(table.pages, rows.split(table.page_rows), strict=False):
            self._place(some, table.stride, page * self.layout.page_size)
        self.image.tables[name, part] = table, gain

    def _write(self, target: Target, part: Part, matrix: Tensor) -> None:
        for strip in self.placement.strips[target.module.name, part]:
            self._place(matrix[strip.rows, strip.cols], strip.stride, strip.start)

    def _place(self, values: Tensor, stride: int, start: int) -> None:
        self.image.pages.as_strided(values.shape, (stride, 1), start).copy_(values)


def normalised(factor: Tensor) -> tuple[Tensor, float]:
    """Split off a power of two, exactly, so that no factor is too large or small for float16."""
    gain = 2.0 ** (math.frexp(factor.abs().max().item())[1] - 1)
    return factor / gain, gain
