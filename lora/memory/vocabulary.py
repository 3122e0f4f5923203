"""Applying an adapter's updates to the embedding and the LM head.

These updates run outside CUDA graphs, on full-width outputs, after the TP ranks' parts have been
combined. So an adapter can have its own vocabulary size, and a batch without such an adapter pays
nothing. The methods here run collectives, so every TP rank must call them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lora.group import TPGroup
from lora.kernels import LoraKernels
from lora.memory.page_plan import Table


class PagedTable:
    """A matrix stored in arena pages, and split by row among the TP ranks.

    Results are float32, multiplied by `gain`, and complete on every TP rank. `pages` lists all the
    adapter's arena pages, of which `table.pages` selects this matrix's.
    """

    def __init__(
        self,
        table: Table,
        gain: float,
        pages: list[int],
        arena: Tensor,
        kernels: LoraKernels,
        group: TPGroup,
    ) -> None:
        self._table, self._gain, self._kernels, self._group = table, gain, kernels, group
        self._pages = arena.new_tensor(
            pages[table.pages.start : table.pages.stop], dtype=torch.int32
        )
        self._arena = arena

    def lookup(self, index: Tensor) -> Tensor:
        """Return `matrix[index]`, as `[len(index), width]`."""
        table, local = self._table, index - self._table.held.start
        held = local.clamp(0, len(table.held) - 1)
        shape = len(self._arena), table.page_rows, table.width
        rows = self._arena.as_strided(shape, (self._arena.stride(0), table.stride, 1))
        found = rows[self._pages[held // table.page_rows], held % table.page_rows].float()
        return self._group.all_reduce(found * (held == local)[:, None]) * self._gain

    def project(self, x: Tensor) -> Tensor:
        """Return `x @ matrix.T`, as `[len(x), height]`."""
        table = self._table
        local = self._kernels.project(
            x.contiguous(), self._arena, self._pages, table.stride, len(table.held)
        )
        return self._group.all_gather(local)[:, : table.height] * self._gain


@dataclass(frozen=True)
class TableUpdate:
    """One adapter's update of the embedding or of the LM head. Absent parts are `None`."""

    tokens: Tensor | None = None  # Sorted ids of the tokens whose rows are replaced
    rows: PagedTable | None = None  # [len(tokens), hidden]: the replacement rows
    a: PagedTable | None = None  # [vocabulary, rank] for the embedding; [rank, hidden] for the head
    b: PagedTable | None = None  # [outputs, rank]; its gain includes the LoRA scale
    affine: PagedTable | None = None  # [outputs, 2]: scale - 1, and shift

    def finish(self, y: Tensor, low: Tensor | None, dtype: torch.dtype) -> None:
        """Add `low @ B.T` to `y` in place, then apply the affine update. `low` is A's output."""
        if self.b and low is not None:
            y += self.b.project(low.to(dtype))
        if self.affine:
            excess, shift = self.affine.project(torch.eye(2, dtype=dtype, device=y.device))
            y += y * excess + shift


@dataclass(frozen=True)
class VocabularyUpdate:
    """One adapter's vocabulary size, and its updates of the embedding and the heads."""

    size: int
    embedding: TableUpdate
    head: TableUpdate
    score: TableUpdate = TableUpdate()  # A classifier's head: all its `rows`, and any bias

    def scores(self, hidden: Tensor) -> Tensor | None:
        """Return the `[rows, labels]` output of the adapter's own classifier, if it has one."""
        if not self.score.rows:
            return None
        self.score.finish(scores := self.score.rows.project(hidden), None, hidden.dtype)
        return scores

    def adapt_embedding(self, x: Tensor, tokens: Tensor) -> None:
        """Apply the adapter in place to `x`, the base `[rows, hidden]` embeddings of `tokens`."""
        update = self.embedding
        if update.rows and update.tokens is not None:
            index = torch.searchsorted(update.tokens, tokens).clamp(max=len(update.tokens) - 1)
            x.copy_(
                torch.where((update.tokens[index] == tokens)[:, None], update.rows.lookup(index), x)
            )
        update.finish(x, update.a.lookup(tokens) if update.a else None, x.dtype)

    def adapt_logits(self, logits: Tensor, hidden: Tensor) -> None:
        """Apply the adapter in place to the first `size` columns of the base model's `logits`.

        `hidden` is the LM head's input. The caller pads `logits` to at least `size` columns.
        """
        update, logits = self.head, logits[:, : self.size]
        if update.rows and update.tokens is not None:
            logits[:, update.tokens] = update.rows.project(hidden)
        update.finish(logits, update.a.project(hidden) if update.a else None, hidden.dtype)
