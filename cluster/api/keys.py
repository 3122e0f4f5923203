"""The keys that an ingress accepts, which may change in a file while it runs."""

import hmac
import time

from cluster.config import KeySource, read_keys
from cluster.logs import logger

REREAD_S = 1  # seconds for which a key file's content is trusted


class KeyRing:
    """The keys of one kind. The constructor raises as `read_keys` does.

    If a key file later becomes unreadable or empty, no key of its kind is accepted until it is
    mended. Keeping the earlier keys would undo an attempt to revoke them.
    """

    def __init__(self, source: KeySource) -> None:
        self._source, self._digests, self._read_at = source, read_keys(source), time.monotonic()

    def accepts(self, digest: bytes) -> bool:
        """Whether `digest` is the `key_digest` of one of the keys."""
        if time.monotonic() > self._read_at + REREAD_S:
            self._reread()
        return any(hmac.compare_digest(digest, own) for own in self._digests)

    def _reread(self) -> None:
        self._read_at = time.monotonic()
        try:
            self._digests = read_keys(self._source)
        except (OSError, ValueError) as error:
            if self._digests:
                logger.error("No key of this file is accepted until it is mended: %s", error)
            self._digests = frozenset()
