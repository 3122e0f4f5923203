"""Loads adapters into the arena on background threads, from the host cache or from their files."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from lora.checkpoint.digest import is_intact
from lora.checkpoint.files import open_tensors
from lora.checkpoint.folder import CONFIG
from lora.checkpoint.mixture import MixturePart, mixed_plan, mixed_tensors
from lora.checkpoint.tensors import Tensors
from lora.checkpoint.update_values import UpdateValues, Weights, find_unchanged_tables
from lora.memory.packing import PackedAdapter, pack
from lora.memory.page_plan import PagePlan, plan_pages
from lora.memory.pool import AdapterPool
from worker.backend import Backend
from worker.config import EngineConfig
from worker.messages import Adapter
from worker.runner.host_cache import HostCache
from worker.runner.norm_store import NormStore
from worker.runner.pacing import Pacer
from worker.scheduler.step import AdapterLoad, AdapterLoadResult

THREADS = 4  # several, so that a slow load does not block a quick one
# The number of page plans to cache. Many adapters share a config and tensor shapes, and so a plan.
CACHED_SHAPES = 16


class AdapterLoader:
    """Runs this rank's `AdapterLoad`s on a thread pool, so that they do not stall the step loop.

    Each load sends exactly one `AdapterLoadResult` to rank 0 through `reports`, even if it fails.
    """

    def __init__(
        self,
        pool: AdapterPool,
        weights: Weights,
        backend: Backend,
        config: EngineConfig,
        reports: Connection,
    ) -> None:
        self.host_cache = HostCache(config.host_cache_bytes, pool.arena)
        self.pacer, self._norms = Pacer(backend.on_gpu), NormStore()
        self._pool, self._backend, self._reports = pool, backend, reports
        self._weights, self._fetch = weights, config.fetch
        self._stream = torch.cuda.Stream(backend.device) if backend.on_gpu else None
        self._threads = ThreadPoolExecutor(THREADS, "loader")
        self._sending = threading.Lock()
        self._page_plan = lru_cache(CACHED_SHAPES)(partial(plan_pages, layout=pool.layout))

    def start(self, load: AdapterLoad) -> None:
        """Queue a load and return at once. Call this from the step loop."""
        # Steps already queued on the GPU may still use the load's pages or slot, so the load waits
        # for a fence recorded now.
        self._threads.submit(self._run, load, self._backend.fence())

    def _run(self, load: AdapterLoad, fence: torch.cuda.Event | None) -> None:
        error = ""
        try:
            if self._stream is None or fence is None:
                self._install(load)
            else:
                with torch.cuda.device(self._backend.device), torch.cuda.stream(self._stream):
                    self._stream.wait_event(fence)
                    self._install(load)
        except Exception as cause:  # any failure must be reported, or requests would wait forever
            error = f"{type(cause).__name__}: {cause}"
        with self._sending:
            self._reports.send(AdapterLoadResult(load.adapter.digest, error))

    def _install(self, load: AdapterLoad) -> None:
        pause = self.pacer.pauses()
        read = partial(self._read, load.adapter, pause)
        with self.host_cache.holding(load.adapter.digest, read, pause) as packed:
            try:
                self._pool.install(load.slot, packed, load.pages, pause)
            finally:  # even after an error, no copy may be under way when its pages are reused
                if self._stream:
                    self._stream.synchronize()

    def _read(self, adapter: Adapter, pause: Callable[[], None]) -> PackedAdapter:
        """Read an adapter's files, or those of a mixture's parts, and pack this rank's shard."""
        layout, backend = self._pool.layout, self._backend
        with ExitStack() as files:
            if adapter.parts:
                opened = [(*self._open(part, files, pause), w) for part, w in adapter.parts]
                parts = [MixturePart(p.plan, tensors, weight) for p, tensors, weight in opened]
                page_plan = PagePlan(mixed_plan([part.plan for part in parts]), layout)
                tensors = mixed_tensors(parts)
            else:
                page_plan, tensors = self._open(adapter, files, pause)
            norms = self._norms.get(adapter.digest)
            values = UpdateValues(tensors, self._weights, backend.device, norms)
            packed = pack(page_plan, values, backend.storage_dtype, pause)
            self._norms.put(adapter.digest, values.norms)
            return packed

    def _open(
        self, adapter: Adapter, files: ExitStack, pause: Callable[[], None]
    ) -> tuple[PagePlan, Tensors]:
        """Fetch, verify and open one adapter's files. They stay available until `files` closes."""
        folder = Path(files.enter_context(self._fetch(adapter.folder)))
        if not is_intact(folder, adapter.files_digest, pause):
            raise ValueError("its stored files are damaged; load the adapter again")
        tensors, config = open_tensors(folder), (folder / CONFIG).read_bytes()
        page_plan = self._page_plan(config, tuple(tensors.header.items()), adapter.copies)
        # The ingress computed `copies` from the base model's files, which may have changed since
        # this rank loaded its weights. So check `copies` against this rank's checkpoint.
        lora_targets = self._pool.layout.lora_targets
        if adapter.copies and adapter.copies - find_unchanged_tables(
            page_plan.plan, tensors, lora_targets, self._weights
        ):
            raise ValueError("the base model's files have changed; restart the server")
        return page_plan, tensors
