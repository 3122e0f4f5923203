"""A chat's images: loading them, and making room for them in the prompt."""

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial

from cachetools import LRUCache

from cluster.adapters.registry import ResolvedModel
from cluster.config import ServiceConfig
from cluster.control.messages import OverloadedError
from cluster.errors import ContextLengthError, InvalidRequestError
from cluster.generation import image_sources
from cluster.generation.thread_pools import ThreadPools
from cluster.text.chat import Conversation
from cluster.text.tokenizer import Tokenizer
from worker.images.processor import ImageProcessor, count_pixels
from worker.messages import Capacity, Image
from worker.models.vision import Grid, Text, VisionSpec
from worker.rank_plan import RankPlan

LARGE_PIXELS = 4_000_000
MAX_FETCHES = 32  # at a time
MAX_HELD_BYTES = 2 << 30  # of the images of all an ingress's open requests
CACHED_GRIDS = 4096  # a chat sends its earlier images again in each turn
MAX_REQUEST_BYTES = 256 << 20  # of a request's images; each of its `n` choices carries a copy


class ChatImages:
    """Its methods raise `InvalidRequestError`, and `load` also `OverloadedError`."""

    def __init__(self, config: ServiceConfig, threads: ThreadPools) -> None:
        self._config, self._threads = config, threads
        self._grids = LRUCache[str, Grid](CACHED_GRIDS)
        self._fetches, self._held = asyncio.Semaphore(MAX_FETCHES), 0

    async def load(
        self,
        chat: Conversation,
        model: ResolvedModel,
        capacity: Capacity,
        copies: int,
        held: ExitStack,
    ) -> list[Image]:
        """The chat's images, each read and decoded once to check it. They have no spans yet.

        Their bytes count against `MAX_HELD_BYTES` until `held` closes.
        """
        urls, access, images = chat.image_urls, self._config.media, list[Image]()
        refusal = capacity.image_refusal or (model.adapter and model.adapter.image_refusal)
        if urls and refusal:
            raise _refused(f"it has an image, but {refusal}")
        if len(urls) > access.max_images:
            raise _refused(
                f"it has {len(urls)} images, and --limit-mm-per-prompt allows {access.max_images}"
            )
        for number, url in enumerate(urls, 1):
            try:
                images.append(await self._image(url, copies, held))
            except ValueError as error:
                raise _refused(f"image {number} cannot be used: {error}") from error
            if sum(image.tokens for image in images) >= (room := capacity.room(model.adapter)):
                raise ContextLengthError(room, "The images alone have more.", "messages")
            if copies * sum(len(image.data) for image in images) > MAX_REQUEST_BYTES:
                raise _refused(f"its images' sizes times n pass {MAX_REQUEST_BYTES:,} bytes")
        return images

    def expand(self, text: str, images: Sequence[Image], tokenizer: Tokenizer) -> str:
        """Replace each image's marker with its placeholders, as transformers' processors do."""

        def spelt(pieces: Text) -> str:
            return "".join(
                own if isinstance(own, str) else tokenizer.spellings([own])[0] for own in pieces
            )

        spec = self._spec
        first, *others = text.split(marker := spelt((spec.marker,)))
        if len(others) != len(images):
            raise _refused(
                f"it has {len(images)} images, but the chat template wrote {marker} {len(others)} "
                "times; it may not show images, or a message may hold that text"
            )
        for image, after in zip(images, others, strict=True):
            rows = spelt(spec.row_break).join(
                [spelt((spec.image_token,)) * image.cols] * image.rows
            )
            first += spelt(spec.opening) + rows + spelt(spec.closing) + after
        return first

    def place(self, tokens: list[int], images: Sequence[Image]) -> tuple[Image, ...]:
        """The images with their spans, in the tokens of an expanded text."""
        placeholder = self._spec.image_token
        positions, placed = [at for at, token in enumerate(tokens) if token == placeholder], []
        if len(positions) != sum(image.tokens for image in images):
            raise _refused("its text holds the model's placeholder for images")
        for image in images:
            own, positions = positions[: image.tokens], positions[image.tokens :]
            placed.append(replace(image, start=own[0], end=own[-1] + 1))
        return tuple(placed)

    @cached_property
    def _spec(self) -> VisionSpec:
        spec = RankPlan(self._config.engine).spec.vision
        assert spec is not None
        return spec

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._config.engine, self._spec)

    async def _image(self, url: str, copies: int, held: ExitStack) -> Image:
        fetched = None
        if image_sources.is_remote(url):
            async with self._fetches:
                fetched = await image_sources.fetch(url, self._config.media)
        data, digest, pixels = await self._threads.run(
            "image file", 2, partial(self._read, url, fetched)
        )
        held.enter_context(self._holding(min(copies * len(data), MAX_REQUEST_BYTES)))
        if (grid := self._grids.get(digest)) is None:
            # An image waits only for those of a like size. Few at a time bound the memory.
            is_large = pixels > LARGE_PIXELS
            pool, threads = ("image", is_large), 1 if is_large else 2
            grid = await self._threads.run(pool, threads, lambda: self._processor.grid(data))
            if 0 in grid:
                raise ValueError("it is too narrow to give any token")
            self._grids[digest] = grid
        return Image(digest, data, 0, 0, *grid)

    def _read(self, url: str, fetched: bytes | None) -> tuple[bytes, str, int]:
        data = image_sources.read_local(url, self._config.media) if fetched is None else fetched
        return data, hashlib.sha256(data).hexdigest(), count_pixels(data)

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        if self._held + size > MAX_HELD_BYTES:
            raise OverloadedError(f"open requests hold {self._held:,} bytes of images")
        self._held += size
        try:
            yield
        finally:
            self._held -= size


def _refused(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"messages: {cause}", "messages")
