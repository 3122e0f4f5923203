"""Packed adapters in host memory, from which an evicted adapter is loaded again."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lora.memory.packing import PackedAdapter


class _Entry(NamedTuple):
    packed: PackedAdapter
    pages: list[int]  # of the slab


class HostCache:
    """A thread-safe LRU cache of at most `limit` bytes.

    Its pages are those of one slab, which is pinned for a GPU. torch's own pinned allocator would
    round each adapter up to a power of two, and never give memory back.
    """

    def __init__(self, limit: int, arena: Tensor) -> None:
        self.limit, self.size = limit, 0
        self._held = 0  # the part of `size` that loads are using
        count = limit // arena[0].nbytes
        self._slab = torch.empty(count, arena.shape[1], dtype=arena.dtype)
        if arena.is_cuda and count:
            _pin(self._slab)
        # The last page freed is the first used, so an unpinned slab is touched only as needed.
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[str, _Entry] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()

    @contextmanager
    def holding(
        self, digest: str, read: Callable[[], PackedAdapter], pause: Callable[[], None]
    ) -> Iterator[PackedAdapter]:
        """Yields the cached adapter, or else what `read` gives. Meanwhile it is not evicted."""
        with self._lock:
            if entry := self._idle.pop(digest, None):
                self._held += entry.packed.nbytes
        packed, pages = entry or self._copy_in(read(), pause)
        try:
            yield packed
        finally:
            if pages:
                with self._lock:
                    self._idle[digest] = _Entry(packed, pages)
                    self._held -= packed.nbytes

    def _copy_in(self, packed: PackedAdapter, pause: Callable[[], None]) -> _Entry:
        """An adapter for which there is no room stays where it is, and gets no pages."""
        with self._lock:
            if self._held + packed.nbytes > self.limit:
                return _Entry(packed, [])
            self.size, self._held = self.size + packed.nbytes, self._held + packed.nbytes
            while self.size > self.limit:
                _, evicted = self._idle.popitem(last=False)
                self.size -= evicted.packed.nbytes
                self._free += evicted.pages
            pages = [self._free.pop() for _ in packed.pages]
        for page, values in zip(pages, packed.pages, strict=True):
            self._slab[page] = values
            pause()
        return _Entry(replace(packed, pages=[self._slab[page] for page in pages]), pages)


def _pin(slab: Tensor) -> None:
    runtime = torch.cuda.cudart()
    try:
        torch.cuda.check_error(int(runtime.cudaHostRegister(slab.data_ptr(), slab.nbytes, 0)))
    except torch.cuda.CudaError as error:
        raise ValueError(
            f"{slab.nbytes:,} bytes of host memory cannot be pinned ({error}); lower "
            "--host-cache-memory"
        ) from error
    weakref.finalize(slab, runtime.cudaHostUnregister, slab.data_ptr()).atexit = False
