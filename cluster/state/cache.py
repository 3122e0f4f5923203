"""A process's copy of the catalogue, which is never behind an acknowledged change.

A copy is trusted for a short lease, and a change is acknowledged only once that long has passed.
This needs no word between ingresses, so it holds across clusters and with the controller dead.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from cluster.state.journal import Journal
from cluster.state.snapshot import Change, RegistrySnapshot
from cluster.state.storage import StateError, Storage, is_remote

logger = logging.getLogger("polyrank")

FOLDER_LEASE_S, BUCKET_LEASE_S = 0.05, 1.0
PATIENCE_S = 2  # for a state dir that does not answer. Serving then goes on from the last copy


class RegistryCache:
    def __init__(self, storage: Storage) -> None:
        self._journal = Journal(storage)
        self._lease = BUCKET_LEASE_S if is_remote(storage.location) else FOLDER_LEASE_S
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._read_at, self._snapshot = time.monotonic(), self._journal.read()
        self._reading: asyncio.Task[None] | None = None
        self._patient_until, self._failing = -math.inf, False

    async def current(self) -> RegistrySnapshot:
        asked = time.monotonic()
        if asked - self._read_at > self._lease / 2:
            self._refresh()  # early, so that under steady load no request waits
        while asked - self._read_at > self._lease:
            reading = self._refresh()
            await asyncio.wait([reading], timeout=self._patient_until - time.monotonic())
            if self._failing or not reading.done():
                break
        return self._snapshot

    async def commit(self, decide: Callable[[RegistrySnapshot], Change]) -> None:
        run = asyncio.get_running_loop().run_in_executor
        self._adopt(await run(self._writer, self._journal.commit, self._snapshot, decide))
        await asyncio.sleep(self._lease)

    def _refresh(self) -> asyncio.Task[None]:
        if self._reading is None or self._reading.done():
            self._patient_until = time.monotonic() + PATIENCE_S / (10 if self._failing else 1)
            self._reading = asyncio.create_task(self._read())
        return self._reading

    async def _read(self) -> None:
        started, run = time.monotonic(), asyncio.get_running_loop().run_in_executor
        try:
            self._adopt(await run(self._reader, self._journal.read, self._snapshot))
        except StateError as error:
            if not self._failing:
                logger.warning("Serving the catalogue as it last was, because %s", error)
            self._failing = True
        else:
            self._read_at, self._failing = started, False

    def _adopt(self, snapshot: RegistrySnapshot) -> None:
        if (snapshot.number, snapshot.base) > (self._snapshot.number, self._snapshot.base):
            self._snapshot = snapshot
