"""Writing one TP rank's shard of an adapter into pages in host memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora.checkpoint.plan import LowRank, ModuleUpdate
from lora.checkpoint.update_values import UpdateValues
from lora.directory import ADDRESS_UNIT, AFFINE, RANK, ROW_ALIGN, SCALE, LoraSite, SiteModule
from lora.memory.page_plan import PagePlan, Part, Table

# Elements of A and B packed at a time; few enough to stay in the CPU cache.
STACKED_VALUES = 1 << 19


class KernelNeeds(NamedTuple):
    """Which LoRA kernels a set of adapters needs, so that a step can skip the others.

    `low_rank` and `affine` are bitmasks: bit `i` is set if some adapter has that kind of update at
    site `i`. `a | b` covers the adapters of both.
    """

    max_rank: int = 0
    low_rank: int = 0
    affine: int = 0

    def __or__(self, other: "KernelNeeds") -> "KernelNeeds":
        rank = max(self.max_rank, other.max_rank)
        return KernelNeeds(rank, self.low_rank | other.low_rank, self.affine | other.affine)


@dataclass
class PackedAdapter:
    """An adapter in host memory, ready to be copied into any free pages."""

    pages: Tensor  # [pages, page size]
    row: NDArray[np.int32]  # The adapter's directory row, with the strip addresses left as 0
    # [strips, 2]: the index of each strip's address in `row`, and its offset in flattened `pages`.
    addresses: NDArray[np.int64]
    vocabulary: int  # The adapter's vocabulary size
    needs: KernelNeeds = field(default_factory=KernelNeeds)
    # The embedding's and LM head's matrices, each with a gain by which to multiply its values.
    tables: dict[tuple[str, Part], tuple[Table, float]] = field(default_factory=dict)
    replaced_tokens: dict[str, Tensor] = field(default_factory=dict)  # Sorted token ids, by module

    @property
    def nbytes(self) -> int:
        """The host memory that the adapter occupies."""
        size = self.pages.nbytes
        if self.pages.is_pinned():  # torch rounds pinned blocks up to a power of two
            size = 1 << (size - 1).bit_length()
        return size + self.row.nbytes + self.addresses.nbytes

    def row_at(self, pages: list[int]) -> NDArray[np.int32]:
        """Return the adapter's directory row, given the arena pages that it is copied to."""
        page_elements, (entries, starts) = self.pages.shape[1], self.addresses.T
        page, offset = np.divmod(starts, page_elements)
        row = self.row.copy()
        row[entries] = (np.array(pages)[page] * page_elements + offset) // ADDRESS_UNIT
        return row


def pack(
    page_plan: PagePlan,
    values: UpdateValues,
    dtype: torch.dtype,
    pinned: bool = False,
    pause: Callable[[], None] = lambda: None,
) -> PackedAdapter:
    """Write an adapter's values, as `dtype`, at the positions that `page_plan` assigns.

    Runs on a loader thread. `pinned` allocates pinned memory, for an asynchronous copy to a GPU.
    `pause` is called between small pieces of work, so that the thread can yield the CPU.
    """
    packer, by_shape = _Packer(page_plan, values, dtype, pinned), defaultdict(list)
    for index, site in enumerate(page_plan.layout.sites):
        for target in site.targets:
            if update := page_plan.plan.updates.get(target.module.name):
                packer.add_affine(1 << index, site, target, update)
                pause()
                if pair := update.low_rank:
                    sizes = pair.rank, site.projection.input.width, target.module.width
                    by_shape[sizes, site.cols, target.b.rows].append((1 << index, target, pair))
    # Pack pairs of the same shape together, since each torch call takes the GIL from the step loop.
    for ((rank, inputs, outputs), cols, rows), pairs in by_shape.items():
        count = max(1, STACKED_VALUES // (rank * (inputs + outputs)))
        for first in range(0, len(pairs), count):
            packer.add_pairs(pairs[first : first + count], cols, rows)
            pause()
    for (name, part), table in page_plan.tables.items():
        packer.add_table(name, part, table)
    return packer.packed


class _Packer:
    """Fills in one `PackedAdapter`. A `bit` is `1 << site index`, as in `KernelNeeds`."""

    def __init__(
        self, page_plan: PagePlan, values: UpdateValues, dtype: torch.dtype, pinned: bool
    ) -> None:
        self.page_plan, self.values = page_plan, values
        self.plan, self.layout = plan, layout = page_plan.plan, page_plan.layout
        strips = [(s.entry, s.start) for strips in self.page_plan.strips.values() for s in strips]
        self.packed = PackedAdapter(
            pages=_zeros(page_plan.pages, layout.page_elements, dtype, pinned),
            row=np.zeros(layout.row_size, np.int32),
            addresses=np.array(strips, np.int64).reshape(-1, 2),
            vocabulary=plan.vocabulary,
        )

    def add_pairs(
        self, pairs: list[tuple[int, SiteModule, LowRank]], cols: range, rows: tuple[range, ...]
    ) -> None:
        """Write the columns `cols` of each A and the `rows` of each B, for pairs of one shape."""
        targets, stack = [target for _, target, _ in pairs], self.values.tensors.stack
        a, b = stack([pair.a for _, _, pair in pairs]), stack([pair.b for _, _, pair in pairs])
        gains = _balance(a, b)
        self._write(targets, "a", a[:, :, cols.start : cols.stop])
        self._write(targets, "b", *(b[:, run.start : run.stop].mT for run in rows))
        for (bit, target, pair), gain in zip(pairs, gains, strict=True):
            self.packed.row[target.entry + RANK] = pair.rank
            self.packed.row.view(np.float32)[target.entry + SCALE] = pair.scale * gain
            self.packed.needs |= KernelNeeds(pair.rank, low_rank=bit)

    def add_affine(
        self, bit: int, site: LoraSite, target: SiteModule, update: ModuleUpdate
    ) -> None:
        if not update.affine:
            return
        module, inputs, runs = target.module, site.projection.input.width, target.affine.rows
        if inputs:
            affine = torch.cat(
                [self.values.projection_affine(module, inputs, update, r) for r in runs], 1
            )
        else:
            affine = self.values.norm_affine(module, update, runs[0])
        if site.projection.row_parallel and self.layout.shard.rank:
            affine[1] = 0  # Only TP rank 0 adds the shift, or the all-reduce would repeat it
        self._write([target], "affine", affine[None])
        self.packed.row[target.entry + AFFINE] = 1
        self.packed.needs |= KernelNeeds(affine=bit)

    def add_table(self, name: str, part: Part, table: Table) -> None:
        """Write this TP rank's rows of one matrix of the embedding or the LM head."""
        update, lora_targets = self.plan.updates[name], self.layout.lora_targets
        held, gain = slice(table.held.start, table.held.stop), 1.0
        if part == "rows":
            tokens = update.replaced_tokens
            self.packed.replaced_tokens[name] = torch.tensor(tokens, dtype=torch.int32)
            rows = self.values.replaced_rows(update, tokens[held], table.width)
        elif part == "affine":
            rows = self.values.vocabulary_affine(
                lora_targets, name, update, self.plan.vocabulary
            ).T[held]
        else:
            assert update.low_rank is not None
            pair, stack = update.low_rank, self.values.tensors.stack
            a, b = stack([pair.a]), stack([pair.b])
            (b_gain,) = _balance(a, b)
            whole, gain = (a[0], 1.0) if part == "a" else (b[0], b_gain * pair.scale)
            rows = (whole.T if (name, part) == (lora_targets.embedding, "a") else whole)[held]
        for page, page_values in zip(table.pages, rows.split(table.page_rows), strict=False):
            start = page * self.layout.page_elements
            self.packed.pages.as_strided(page_values.shape, (table.stride, 1), start).copy_(
                page_values
            )
        self.packed.tables[name, part] = table, gain

    def _write(self, targets: list[SiteModule], part: Part, *pieces: Tensor) -> None:
        """Cut one matrix per target into strips, and copy the strips into the pages.

        Each piece is `[targets, height, columns]`. The pieces are concatenated along the columns.
        """
        pages, widths = self.packed.pages, [piece.shape[2] for piece in pieces]
        widths.append(-sum(widths) % ROW_ALIGN)  # With padded rows, each strip is one plain copy
        padded = torch.zeros(*pieces[0].shape[:2], sum(widths), dtype=pages.dtype)
        for place, piece in zip(padded.split(widths, 2), pieces, strict=False):
            place.copy_(piece)
        # NumPy has no bfloat16, so the values are copied as integers of the same size.
        int_type = torch.int32 if pages.dtype == torch.float32 else torch.int16
        flat = pages.view(int_type).numpy().ravel()
        for target, matrix in zip(targets, padded.view(int_type).numpy(), strict=True):
            for strip in self.page_plan.strips[target.module.name, part]:
                values = matrix[strip.rows, strip.cols].ravel()
                flat[strip.start : strip.start + len(values)] = values


def _zeros(rows: int, cols: int, dtype: torch.dtype, pinned: bool) -> Tensor:
    if pinned:
        return torch.zeros(rows, cols, dtype=dtype, pin_memory=True)
    # `np.zeros` lets the OS zero memory lazily on first write, which saves a pass over it.
    return torch.from_numpy(np.zeros((rows, cols * dtype.itemsize), np.uint8)).view(dtype)


def _balance(a: Tensor, b: Tensor) -> list[float]:
    """Rescale stacked A and B in place, so that no rank component leaves float16's range.

    `a` is `[pairs, rank, inputs]` and `b` is `[pairs, outputs, rank]`. Each row of A is divided so
    that its largest magnitude is in [1, 2), and the matching column of B is multiplied by the same
    number. Each whole B is then divided in the same way. Those last divisors are returned as gains,
    by which the caller must multiply the LoRA scales. All are powers of two, so the rescaling is
    exact.
    """
    peaks = a.abs().amax(2)
    row_gains = _power_of_two(peaks)
    a.div_(row_gains[:, :, None])
    # Where A's row is all zero, B's column has no effect. Zero it, so it cannot set B's gain.
    b.mul_((row_gains * (peaks > 0))[:, None, :])
    gains = _power_of_two(b.abs().amax((1, 2)))
    b.div_(gains[:, None, None])
    return gains.tolist()


def _power_of_two(peaks: Tensor) -> Tensor:
    """Round each peak down to a power of two, but not below float32's normal range."""
    return torch.exp2((torch.frexp(peaks).exponent - 1).clamp(min=-126).float())
