"""The features of images, like vLLM's `EncoderCacheManager`. They are only held here."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from worker.messages import Adapter, Image, Request

Key = tuple[str, str, str]


@dataclass(eq=False)
class EncodedImage:
    """One image's features under one adapter. They may still be on their way."""

    key: Key
    image: Image | None  # until it is encoded, since its file is large
    tokens: int
    adapter: Adapter | None  # if one changes the tower
    users: int = 0  # the sequences that wait for it, or have yet to run its last token
    features: Any = None


class EncoderCache:
    """Holds up to `budget` tokens' features, and evicts the least recently used.

    If no image is in use, one sequence's images may exceed the budget, or it could never run.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._entries = budget, OrderedDict[Key, EncodedImage]()
        self.held = self._in_use = 0  # the tokens of all entries, and of those with users

    def acquire(
        self, request: Request, images: list[Image], to_encode: list[EncodedImage]
    ) -> list[EncodedImage] | None:
        """Each image's entry with one more user, or `None` if they do not fit.

        New entries are added to `to_encode`.
        """
        adapter = request.adapter if request.adapter and request.adapter.adapts_tower else None
        # With the salt, the time of an answer does not show which images other callers have sent.
        keys = [
            (own.digest, adapter.digest if adapter else "", request.cache_salt) for own in images
        ]
        sizes = {key: image.tokens for key, image in zip(keys, images, strict=True)}
        more = sum(
            n
            for key, n in sizes.items()
            if key not in self._entries or not self._entries[key].users
        )
        if more and self._in_use and self._in_use + more > self._budget:
            return None
        for key, image in zip(keys, images, strict=True):
            if key not in self._entries:
                self._entries[key] = EncodedImage(key, image, image.tokens, adapter)
                self.held += image.tokens
                to_encode.append(self._entries[key])
            self._entries[key].users += 1
        self._in_use += more
        self._evict()
        return [self._entries[key] for key in keys]

    def release(self, entry: EncodedImage) -> None:
        entry.users -= 1
        if entry.users:
            return
        self._in_use -= entry.tokens
        if entry.features is None:  # its encoding failed, or will be skipped
            self._remove(entry)
        else:
            self._entries.move_to_end(entry.key)
            self._evict()

    def _evict(self) -> None:
        while self.held > max(self._budget, self._in_use):
            self._remove(next(entry for entry in self._entries.values() if not entry.users))

    def _remove(self, entry: EncodedImage) -> None:
        self.held -= self._entries.pop(entry.key).tokens
