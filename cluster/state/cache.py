"""A process's cached copy of the registry, which reflects every acknowledged change.

A reader trusts its copy for a short lease, and a writer waits for one lease before it acknowledges
a change. This needs no messages between ingresses, so it also works across clusters and while the
controller is down. Only if the state dir is unreachable is an older copy served.
"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cluster.logs import logger
from cluster.state.journal import Journal
from cluster.state.snapshot import Change, RegistrySnapshot
from cluster.state.storage import StateError, Storage, is_remote

FOLDER_LEASE_S, BUCKET_LEASE_S = 0.05, 1.0  # seconds, for a state dir in a folder or a bucket
# Seconds to wait for a state dir that does not answer, before serving from the last copy.
READ_TIMEOUT_S = 2


class RegistryCache:
    """Async access to the `Journal`, for one event loop. Only the constructor blocks."""

    def __init__(self, storage: Storage) -> None:
        self._journal = Journal(storage)
        self._lease = BUCKET_LEASE_S if is_remote(storage.location) else FOLDER_LEASE_S
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._read_at, self._snapshot = time.monotonic(), self._journal.read()
        self._reading: asyncio.Task[None] | None = None
        self._read_deadline, self._failing = -math.inf, False

    async def current(self) -> RegistrySnapshot:
        """The registry, read again if the lease has expired.

        If the state dir fails or is too slow, this returns the last copy and raises nothing.
        """
        asked = time.monotonic()
        if asked - self._read_at > self._lease / 2:
            self._refresh()  # refresh early, so that under steady load no request waits
        while asked - self._read_at > self._lease:
            reading = self._refresh()
            await asyncio.wait([reading], timeout=self._read_deadline - time.monotonic())
            if self._failing or not reading.done():
                break
        return self._snapshot

    async def commit(
        self,
        decide: Callable[[RegistrySnapshot], Change],
        on_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Run `Journal.commit` on a thread, and wait until other caches' leases have expired.

        `on_commit` runs on that thread, so a change that stands has had it even if this call is
        cancelled.
        """

        def write(known: RegistrySnapshot) -> RegistrySnapshot:
            snapshot = self._journal.commit(known, decide)
            on_commit()
            return snapshot

        run = asyncio.get_running_loop().run_in_executor
        self._keep_newer(await run(self._writer, write, self._snapshot))
        await asyncio.sleep(self._lease)

    def _refresh(self) -> asyncio.Task[None]:
        """Start a read unless one is in progress, and return its task."""
        if self._reading is None or self._reading.done():
            self._read_deadline = time.monotonic() + READ_TIMEOUT_S / (10 if self._failing else 1)
            self._reading = asyncio.create_task(self._read())
        return self._reading

    async def _read(self) -> None:
        started, run = time.monotonic(), asyncio.get_running_loop().run_in_executor
        try:
            self._keep_newer(await run(self._reader, self._journal.read, self._snapshot))
        except StateError as error:
            if not self._failing:
                logger.warning("Serving the registry as it last was, because %s", error)
            self._failing = True
        else:
            self._read_at, self._failing = started, False

    def _keep_newer(self, snapshot: RegistrySnapshot) -> None:
        """Keep a snapshot only if it is newer; a read and a commit may finish in either order."""
        if (snapshot.number, snapshot.base) > (self._snapshot.number, self._snapshot.base):
            self._snapshot = snapshot
