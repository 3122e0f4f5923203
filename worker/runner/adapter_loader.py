"""Bringing adapters into the arena, off the step loop: from the host tier, or else from disk."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from lora.checkpoint.files import is_intact, open_tensors
from lora.checkpoint.folder import CONFIG
from lora.checkpoint.lowering import UpdateValues, Weights, find_copies
from lora.checkpoint.mixture import MixturePart, mixed_plan, mixed_tensors
from lora.checkpoint.tensors import Tensors
from lora.memory.packing import PackedAdapter, pack
from lora.memory.page_plan import PagePlan, plan_pages
from lora.memory.pool import AdapterPool
from worker.backend import Backend
from worker.config import EngineConfig
from worker.messages import Adapter
from worker.runner.pacing import Pacer
from worker.scheduler.step import AdapterLoad, AdapterLoadResult

THREADS = 4  # so that a slow read does not hold up a quick one
REMEMBERED_SHAPES = 16  # many adapters come from one recipe, and differ only in their values


class HostCache:
    """The most recently used images that fit in a number of bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._packed: OrderedDict[str, PackedAdapter] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, digest: str) -> PackedAdapter | None:
        with self._lock:
            if packed := self._packed.pop(digest, None):
                self.size -= packed.nbytes
            return packed

    def put(self, digest: str, packed: PackedAdapter) -> None:
        if packed.nbytes > self.limit:
            return
        with self._lock:
            self._packed[digest] = packed
            self.size += packed.nbytes
            while self.size > self.limit:
                self.size -= self._packed.popitem(last=False)[1].nbytes


class AdapterLoader:
    """Runs each `AdapterLoad` on a thread, and sends rank 0 one `AdapterLoadResult` for it."""

    def __init__(
        self,
        pool: AdapterPool,
        weights: Weights,
        backend: Backend,
        config: EngineConfig,
        reports: Connection,
    ) -> None:
        self.host_cache, self.pacer = HostCache(config.host_cache_bytes), Pacer()
        self._pool, self._backend, self._reports = pool, backend, reports
        self._weights, self._fetch = weights, config.fetch
        self._stream = torch.cuda.Stream(backend.device) if backend.on_gpu else None
        self._threads = ThreadPoolExecutor(THREADS, "loader")
        self._sending = threading.Lock()
        self._page_plan = lru_cache(REMEMBERED_SHAPES)(partial(plan_pages, layout=pool.layout))

    def start(self, load: AdapterLoad) -> None:
        # Steps that are already queued on the device may still use these pages or this slot.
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
                    self._stream.synchronize()
        except Exception as cause:  # it must reach the requests that wait, whatever it is
            error = f"{type(cause).__name__}: {cause}"
        with self._sending:
            self._reports.send(AdapterLoadResult(load.adapter.digest, error))

    def _install(self, load: AdapterLoad) -> None:
        pause = self.pacer.pauses()
        packed = self.host_cache.take(load.adapter.digest) or self._read(load.adapter, pause)
        self._pool.install(load.slot, packed, load.pages, pause)
        self.host_cache.put(load.adapter.digest, packed)

    def _read(self, adapter: Adapter, pause: Callable[[], None]) -> PackedAdapter:
        layout, backend = self._pool.layout, self._backend
        with ExitStack() as files:
            if adapter.parts:
                opened = [(*self._open(part, files, pause), w) for part, w in adapter.parts]
                parts = [MixturePart(own.plan, tensors, weight) for own, tensors, weight in opened]
                page_plan = PagePlan(mixed_plan([part.plan for part in parts]), layout)
                tensors = mixed_tensors(parts)
            else:
                page_plan, tensors = self._open(adapter, files, pause)
            values = UpdateValues(tensors, self._weights, backend.device)
            return pack(page_plan, values, backend.stored, backend.on_gpu, pause)

    def _open(
        self, adapter: Adapter, files: ExitStack, pause: Callable[[], None]
    ) -> tuple[PagePlan, Tensors]:
        folder = Path(files.enter_context(self._fetch(adapter.folder)))
        if not is_intact(folder, adapter.digest, pause):
            raise ValueError("its stored files are damaged; load the adapter again")
        tensors, config = open_tensors(folder), (folder / CONFIG).read_bytes()
        page_plan = self._page_plan(config, tuple(tensors.header.items()), adapter.copies)
        # The ingress found `copies` in the base's files, which may have changed since we started.
        lora_targets = self._pool.layout.lora_targets
        if adapter.copies and adapter.copies - find_copies(
            page_plan.plan, tensors, lora_targets, self._weights
        ):
            raise ValueError("the base model's files have changed; restart the server")
        return page_plan, tensors
