"""An adapter's terms on the embedding and the head.

They act on whole rows, after the ranks' parts are joined, and outside any graph. So an adapter can
have a vocabulary of its own size, and a batch with no such adapter does no such work.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lora.group import TPGroup
from lora.kernels import LoraKernels
from lora.memory.page_plan import Table


class PagedTable:
    """A matrix whose rows are split among the ranks. Results are float32, and whole on each."""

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
        """`matrix[index]`."""
        table, local = self._table, index - self._table.held.start
        held = local.clamp(0, len(table.held) - 1)
        shape = len(self._arena), table.page_rows, table.width
        rows = self._arena.as_strided(shape, (self._arena.stride(0), table.stride, 1))
        found = rows[self._pages[held // table.page_rows], held % table.page_rows].float()
        return self._group.all_reduce(found * (held == local)[:, None]) * self._gain

    def project(self, x: Tensor) -> Tensor:
        """`x @ matrix.T`."""
        table = self._table
        own = self._kernels.project(
            x.contiguous(), self._arena, self._pages, table.stride, len(table.held)
        )
        return self._group.all_gather(own)[:, : table.height] * self._gain


@dataclass(frozen=True)
class TableUpdate:
    tokens: Tensor | None = None  # sorted; `rows` has one row for each
    rows: PagedTable | None = None
    a: PagedTable | None = None
    b: PagedTable | None = None
    affine: PagedTable | None = None

    def finish(self, y: Tensor, low: Tensor | None, dtype: torch.dtype) -> None:
        if self.b and low is not None:
            y += self.b.project(low.to(dtype))
        if self.affine:
            excess, shift = self.affine.project(torch.eye(2, dtype=dtype, device=y.device))
            y += y * excess + shift


@dataclass(frozen=True)
class VocabularyUpdate:
    size: int
    embedding: TableUpdate
    head: TableUpdate

    def adapt_embedding(self, x: Tensor, tokens: Tensor) -> None:
        """Turn the base model's embeddings into the adapter's, in place."""
        side = self.embedding
        if side.rows and side.tokens is not None:
            index = torch.searchsorted(side.tokens, tokens).clamp(max=len(side.tokens) - 1)
            x.copy_(
                torch.where((side.tokens[index] == tokens)[:, None], side.rows.lookup(index), x)
            )
        side.finish(x, side.a.lookup(tokens) if side.a else None, x.dtype)

    def adapt_logits(self, logits: Tensor, hidden: Tensor) -> None:
        """Turn the first `size` of the base model's logits into the adapter's, in place."""
        side, logits = self.head, logits[:, : self.size]
        if side.rows and side.tokens is not None:
            logits[:, side.tokens] = side.rows.project(hidden)
        side.finish(logits, side.a.project(hidden) if side.a else None, hidden.dtype)
