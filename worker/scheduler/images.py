"""Gives sequences their images' features, and keeps some models' images in one chunk."""

import math

from worker.messages import Capacity, Image
from worker.scheduler.encoder_cache import EncoderCache
from worker.scheduler.fair_queue import FairQueue
from worker.scheduler.sequence import Sequence
from worker.scheduler.step import SchedulerOutput


class ImageManager:
    def __init__(self, capacity: Capacity, waiting: FairQueue, cached_tokens: int) -> None:
        self.cache, self._keeps_whole = EncoderCache(cached_tokens), capacity.keeps_images_whole
        self._waiting, self._is_blocked = waiting, False

    def begin_scan(self) -> None:
        """Call this in each step before `is_ready`, which must be asked in queue order."""
        self._is_blocked = False

    def is_ready(self, sequence: Sequence, computed: int, step: SchedulerOutput) -> bool:
        """Whether a waiting sequence has the features of its images past `computed` positions.

        If not, `step` starts encoding them, provided that the cache has room.
        """
        needed = [image for image in sequence.request.images if image.end > computed]
        if not all(image in sequence.images for image in needed):
            self.release(sequence)  # its hit has shrunk, and to hold only some could deadlock
            if not self._acquire(sequence, needed, step):
                return False
        if any(entry.features is None for entry in sequence.images.values()):
            return False
        self.release(sequence, before=computed)
        return True

    def least_end(self, sequence: Sequence) -> int:
        """The end of the shortest chunk that a running sequence can have."""
        whole = self._uncut(sequence, sequence.computed + 1)
        return whole.end if whole else sequence.computed + 1

    def add_to_chunk(self, sequence: Sequence, rows: int, step: SchedulerOutput) -> int:
        """Give `step` the features for a chunk of about `rows`, and return the chunk's length.

        An image that cannot be cut waits for the next chunk. If it comes first, it runs whole, even
        past the step's budget, since decodes might never leave enough for it.
        """
        assert sequence.req_index is not None
        start = sequence.computed
        if whole := self._uncut(sequence, start + rows):
            rows = (whole.start if whole.start > start else whole.end) - start
        for image, entry in sequence.images.items():
            if image.start < start + rows:
                step.features[sequence.req_index, image.start] = entry.features
        self.release(sequence, before=start + rows)
        return rows

    def release(self, sequence: Sequence, before: float = math.inf) -> None:
        """Let go of the features of the sequence's images that end by this position."""
        for image in [image for image in sequence.images if image.end <= before]:
            self.cache.release(sequence.images.pop(image))

    def _acquire(self, sequence: Sequence, images: list[Image], step: SchedulerOutput) -> bool:
        """Hold the images' cache entries, with room taken from later sequences if necessary.

        Once one sequence finds no room, no later one of the scan gets any, so it cannot starve.
        """
        if self._is_blocked:
            return False
        if not (entries := self.cache.acquire(sequence.request, images, step.to_encode)):
            place = self._waiting.place
            for later in (own for own in self._waiting.sequences if place(sequence) < place(own)):
                self.release(later)
            entries = self.cache.acquire(sequence.request, images, step.to_encode)
        if entries:
            sequence.images = dict(zip(images, entries, strict=True))
        self._is_blocked = not entries
        return bool(entries)

    def _uncut(self, sequence: Sequence, position: int) -> Image | None:
        return sequence.image_around(position) if self._keeps_whole else None
