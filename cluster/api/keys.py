"""The keys and the tenants that an ingress accepts, whose files may change while it runs."""

import hmac
import time
from pathlib import Path

from cluster.config import KeySource, read_keys
from cluster.logs import logger
from cluster.tenants import Tenants, parse_tenants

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


class TenantFile:
    """The tenants of `--tenants`, or none. The constructor raises as `read_tenants` does.

    A broken edit leaves the last good one in force, so that one typo locks no team out.
    """

    def __init__(self, path: Path | None) -> None:
        self._path, self._read_at, self._problem = path, time.monotonic(), ""
        self._data = path.read_bytes() if path else b""
        self._tenants = parse_tenants(self._data, path) if path else Tenants({}, {})

    def current(self) -> Tenants:
        if self._path and time.monotonic() > self._read_at + REREAD_S:
            self._reread(self._path)
        return self._tenants

    def _reread(self, path: Path) -> None:
        self._read_at = time.monotonic()
        try:
            if (data := path.read_bytes()) != self._data:
                self._data = data
                self._tenants, self._problem = parse_tenants(data, path), ""
                logger.info("%s now has %d tenants", path, len(self._tenants.by_name))
        except (OSError, ValueError) as error:
            if str(error) != self._problem:
                logger.error("The tenants stay as they were, because %s", error)
            self._problem = str(error)
