"""Writing one TP rank's shard of an adapter into pages in host memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lora.checkpoint.plan import LowRank, ModuleUpdate
from lora.checkpoint.update_values import UpdateValues
from lora.directory import AFFINE, NO_RECORD, RANK, ROW_ALIGN, SCALE, LoraSite, SiteModule
from lora.layout import SCORE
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

    def covers(self, other: "KernelNeeds") -> bool:
        return self | other == self


@dataclass
class PackedAdapter:
    """An adapter in host memory, ready to be copied into any free pages."""

    pages: Tensor | Sequence[Tensor]  # [pages, page size]
    # The adapter's directory row and then its experts' records, with the addresses left as 0.
    row: NDArray[np.int32]
    # [addresses, 2]: each address's index in `row`, and its offset in flattened `pages`.
    addresses: NDArray[np.int64]
    records: NDArray[np.int64]  # [records, 2]: each one's offset in flattened `pages`, and length
    vocabulary: int  # The adapter's vocabulary size
    needs: KernelNeeds = field(default_factory=KernelNeeds)
    # The embedding's and LM head's matrices, each with a gain by which to multiply its values.
    tables: dict[tuple[str, Part], tuple[Table, float]] = field(default_factory=dict)
    replaced_tokens: dict[str, Tensor] = field(default_factory=dict)  # Sorted token ids, by module

    @property
    def nbytes(self) -> int:
        """The host memory that the adapter occupies."""
        tables = self.row, self.addresses, self.records
        return len(self.pages) * self.pages[0].nbytes + sum(table.nbytes for table in tables)


def pack(
    page_plan: PagePlan,
    values: UpdateValues,
    dtype: torch.dtype,
    pause: Callable[[], None] = lambda: None,
) -> PackedAdapter:
    """Write an adapter's values, as `dtype`, at the positions that `page_plan` assigns.

    Runs on a loader thread. `pause` is called between small pieces of work, so that the thread can
    yield the CPU.
    """
    packer, by_shape = _Packer(page_plan, values, dtype), defaultdict(list)
    for index, site in enumerate(page_plan.layout.sites):
        for target in site.targets:
            if update := page_plan.plan.updates.get(target.module.name):
                packer.add_affine(1 << index, site, target, update)
                pause()
                if pair := update.low_rank:
                    sizes = pair.rank, site.projection.input.width, target.module.width
                    by_shape[sizes, site.cols, target.b.rows].append((index, target, pair))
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

    def __init__(self, page_plan: PagePlan, values: UpdateValues, dtype: torch.dtype) -> None:
        self.page_plan, self.values = page_plan, values
        self.plan, self.layout = plan, layout = page_plan.plan, page_plan.layout
        records = page_plan.records.values()
        strips = chain(*page_plan.strips.values(), (record.place for record in records))
        # `np.zeros` lets the OS zero memory lazily on first write, which saves a pass over it.
        shape = page_plan.pages, layout.page_elements * dtype.itemsize
        self.pages = torch.from_numpy(np.zeros(shape, np.uint8)).view(dtype)
        self.packed = PackedAdapter(
            pages=self.pages,
            row=np.zeros(page_plan.row_size, np.int32),
            addresses=np.array([(s.entry, s.start) for s in strips], np.int64).reshape(-1, 2),
            records=np.array([(r.place.start, r.size) for r in records], np.int64).reshape(-1, 2),
            vocabulary=plan.vocabulary,
        )
        for site in (site for site in layout.sites if site.projection.stacked):
            self.packed.row[site.expert_records :][: site.projection.experts] = NO_RECORD

    def add_pairs(
        self, pairs: list[tuple[int, SiteModule, LowRank]], cols: range, rows: tuple[range, ...]
    ) -> None:
        """Write the columns `cols` of each A and the `rows` of each B, for pairs of one shape.

        Each pair comes with the index of its site.
        """
        targets, stack = [target for _, target, _ in pairs], self.values.tensors.stack
        a, b = stack([pair.a for _, _, pair in pairs]), stack([pair.b for _, _, pair in pairs])
        gains = _balance(a, b)
        self._write(targets, "a", a[:, :, cols.start : cols.stop])
        self._write(targets, "b", *(b[:, run.start : run.stop].mT for run in rows))
        for (index, target, pair), gain in zip(pairs, gains, strict=True):
            entry = self.page_plan.origin(self.layout.sites[index], target) + target.entry
            self.packed.row[entry + RANK] = pair.rank
            self.packed.row.view(np.float32)[entry + SCALE] = pair.scale * gain
            self.packed.needs |= KernelNeeds(pair.rank, low_rank=1 << index)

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
            affine = torch.cat([self.values.norm_affine(module, update, r) for r in runs], 1)
        if site.projection.row_parallel and self.layout.shard.rank:
            affine[1] = 0  # Only TP rank 0 adds the shift, or the all-reduce would repeat it
        self._write([target], "affine", affine[None])
        self.packed.row[target.entry + AFFINE] = 1
        self.packed.needs |= KernelNeeds(affine=bit)

    def add_table(self, name: str, part: Part, table: Table) -> None:
        """Write this TP rank's rows of one matrix of the embedding or of a head."""
        held = slice(table.held.start, table.held.stop)
        if name == SCORE:
            rows, gain = self._score_matrix(part)[held], 1.0
        else:
            rows, gain = self._vocabulary_rows(name, part, held, table.width)
        for page, page_values in zip(table.pages, rows.split(table.page_rows), strict=False):
            start = page * self.layout.page_elements
            self.pages.as_strided(page_values.shape, (table.stride, 1), start).copy_(page_values)
        self.packed.tables[name, part] = table, gain

    def _score_matrix(self, part: Part) -> Tensor:
        head, read = self.plan.head, self.values.tensors.read
        assert head is not None
        if part == "affine" and head.bias:
            return pad(read(head.bias)[:, None], (1, 0))  # a shift, with no change of scale
        return read(head.weight)

    def _vocabulary_rows(
        self, name: str, part: Part, held: slice, width: int
    ) -> tuple[Tensor, float]:
        update, lora_targets = self.plan.updates[name], self.layout.lora_targets
        gain = 1.0
        if part == "rows":
            tokens = update.replaced_tokens
            self.packed.replaced_tokens[name] = torch.tensor(tokens, dtype=torch.int32)
            rows = self.values.replaced_rows(update, tokens[held], width)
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
        return rows, gain

    def _write(self, targets: list[SiteModule], part: Part, *pieces: Tensor) -> None:
        """Cut one matrix per target into strips, and copy the strips into the pages.

        Each piece is `[targets, height, columns]`. The pieces are concatenated along the columns.
        """
        pages, widths = self.pages, [piece.shape[2] for piece in pieces]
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
