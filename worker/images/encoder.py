"""Runs the vision tower on threads of rank 0, so that an image delays no other request's steps."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from multiprocessing.connection import Pipe
from pathlib import Path

import torch
from torch import Tensor

from lora.checkpoint.bind.claims import WRAPPERS
from lora.checkpoint.digest import is_intact
from lora.checkpoint.files import open_tensors, read_plan
from lora.checkpoint.plan import TowerPlan
from lora.checkpoint.tensors import Tensors
from lora.layout import VISION
from worker.backend import Backend
from worker.images.processor import ImageProcessor
from worker.images.tower import Tower
from worker.messages import Adapter
from worker.rank_plan import RankPlan
from worker.scheduler.encoder_cache import EncodedImage
from worker.weights.reader import BaseWeights

LARGE_TOKENS = 1024
CACHED_ADAPTERS = 8  # whose tower tensors stay in host memory


class ImageEncoder:
    """Only the step loop may call `start` and `collect`.

    The constructor raises `ValueError` if the model lacks its tower or its image processor.
    """

    def __init__(self, rank_plan: RankPlan, weights: BaseWeights, backend: Backend) -> None:
        spec = rank_plan.spec.vision
        assert spec is not None
        self._rank_plan, self._backend = rank_plan, backend
        self._processor = ImageProcessor(rank_plan.config, spec)
        self._tower = Tower(spec, weights, backend.device, backend.compute_dtype)
        # `wakeup` gets an empty message for each finished image, which wakes an idle step loop.
        self.wakeup, self._bell_sender = Pipe(duplex=False)
        self._finished: deque[tuple[EncodedImage, Tensor | None, str]] = deque()
        # A small image waits for no large one. One of each at a time bounds the memory.
        self._threads = [ThreadPoolExecutor(1, "tower") for _ in ("small", "large")]
        self._tower_terms = lru_cache(CACHED_ADAPTERS)(self._read_terms)
        self._stream = torch.cuda.Stream(backend.device) if backend.on_gpu else None

    def start(self, entry: EncodedImage) -> None:
        self._threads[entry.tokens > LARGE_TOKENS].submit(self._run, entry)

    def collect(self) -> Iterator[tuple[EncodedImage, Tensor | None, str]]:
        """Yield each finished image, with its features on the host or else an error."""
        while self.wakeup.poll():
            self.wakeup.recv_bytes()
            yield self._finished.popleft()

    def _run(self, entry: EncodedImage) -> None:
        try:
            # An image whose requests have all ended meanwhile is not worth the tower's time.
            self._finished.append((entry, self._encode(entry) if entry.users else None, ""))
        except Exception as error:  # any failure must be reported, or requests would wait forever
            self._finished.append((entry, None, f"{type(error).__name__}: {error!s:.300}"))
        self._bell_sender.send_bytes(b"")

    def _encode(self, entry: EncodedImage) -> Tensor:
        assert entry.image is not None
        with ExitStack() as held:
            if self._stream:
                held.enter_context(torch.cuda.device(self._backend.device))
                held.enter_context(torch.cuda.stream(self._stream))
            terms = self._tower_terms(entry.adapter) if entry.adapter else None
            features = self._tower.encode(self._processor(entry.image.data), terms).cpu()
        if len(features) != entry.tokens:
            raise ValueError(f"the tower gave {len(features)} tokens, not {entry.tokens}")
        return features

    def _read_terms(self, adapter: Adapter) -> tuple[TowerPlan, Tensors] | None:
        with self._rank_plan.config.fetch(adapter.folder) as location:
            if not is_intact(folder := Path(location), adapter.files_digest):
                raise ValueError("the adapter's stored files are damaged; load it again")
            plan = read_plan(folder, self._rank_plan.spec.lora_targets, adapter.copies).tower
            files = open_tensors(folder)
            keys = (key for key in files.header if VISION.match(WRAPPERS.sub("", key)))
            values = {key: files.read(key).clone() for key in keys}
        return (plan, Tensors({}, values.__getitem__)) if plan else None
