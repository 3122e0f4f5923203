"""A chat's images: loading them, and making room for them in the prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock

from cachetools import LRUCache

from cluster.adapters.registry import ResolvedModel
from cluster.config import ServiceConfig
from cluster.errors import InvalidRequestError
from cluster.generation import image_sources
from cluster.generation.thread_pools import ThreadPools
from cluster.text.chat import Conversation
from cluster.text.tokenizer import Tokenizer
from worker.images.processor import ImageProcessor
from worker.messages import Capacity, Image
from worker.models.vision import Grid, Text, VisionSpec
from worker.rank_plan import RankPlan

THREADS = 2  # each may hold a decoded image of the largest size
CACHED_GRIDS = 4096  # a chat sends its earlier images again in each turn
MAX_REQUEST_BYTES = 256 << 20  # of a request's images; each of its `n` choices carries a copy


class ChatImages:
    """Its methods raise `InvalidRequestError`."""

    def __init__(self, config: ServiceConfig, threads: ThreadPools) -> None:
        self._config, self._threads = config, threads
        self._grids, self._lock = LRUCache[str, Grid](CACHED_GRIDS), Lock()

    async def load(
        self, chat: Conversation, model: ResolvedModel, capacity: Capacity, copies: int
    ) -> list[Image]:
        """The chat's images, each read and decoded once to check it. They have no spans yet."""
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
                fetched = (
                    await image_sources.fetch(url, access) if image_sources.is_remote(url) else None
                )
                images.append(
                    await self._threads.run("image", THREADS, partial(self._read, url, fetched))
                )
            except ValueError as error:
                raise _refused(f"image {number} cannot be used: {error}") from error
            if sum(image.tokens for image in images) >= (room := capacity.room(model.adapter)):
                raise _refused(f"its images alone pass the limit of {room} tokens")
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

    def _read(self, url: str, fetched: bytes | None) -> Image:
        data = image_sources.read_local(url, self._config.media) if fetched is None else fetched
        digest, spec = hashlib.sha256(data).hexdigest(), self._spec
        with self._lock:
            grid = self._grids.get(digest)
        grid = grid or spec.grid(self._processor(data))
        if 0 in grid:
            raise ValueError("it is too narrow to give any token")
        with self._lock:
            self._grids[digest] = grid
        return Image(digest, data, 0, 0, *grid)


def _refused(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"messages: {cause}", "messages")
