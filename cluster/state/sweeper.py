"""Collecting what nothing names any more, once a grace period has passed."""

import asyncio
import logging
import time
from collections.abc import Callable, Set

from cluster.config import ServiceConfig
from cluster.state.journal import Journal
from cluster.state.snapshot import Change, RegistrySnapshot
from cluster.state.storage import FullError, StateError, open_storage
from cluster.state.store import Store, digest_in

logger = logging.getLogger("polyrank")

SALVAGE_DAYS = 30  # for which files are kept whose names a damaged catalogue may have lost


class Sweeper:
    """Each controller and `LLM` runs one. It also shows the others that its launch is served."""

    def __init__(self, journal: Journal, store: Store, startup_key: str, grace: float) -> None:
        self._journal, self._store, self._startup_key, self._grace = (
            journal,
            store,
            startup_key,
            grace,
        )
        self._snapshot = RegistrySnapshot()
        self._unnamed: dict[str, float] = {}  # as in the catalogue, with what could not be written

    @classmethod
    def of(cls, config: ServiceConfig) -> "Sweeper":
        storage = open_storage(config.state_dir)
        return cls(Journal(storage), Store(storage), config.startup_key, config.state_grace)

    async def run(self, in_use: Callable[[], Set[str]]) -> None:
        while True:
            try:
                await asyncio.to_thread(self.sweep, time.time(), in_use())
            except StateError as error:
                logger.warning("Unused adapter files were not collected: %s", error)
            await asyncio.sleep(min(60, self._grace / 8))

    def sweep(self, now: float, in_use: Set[str]) -> None:
        """`in_use` are the digests of open requests, which keep their version to the end."""
        # Files are deleted before anything is written, since the disk may be full.
        snapshot = self._snapshot = self._journal.read(self._snapshot)
        since = self._unnamed | snapshot.unnamed
        loose = _loose(snapshot, self._store.folders(), in_use)
        self._store.remove(folder for folder in loose if now - since.get(folder, now) > self._grace)
        folders = self._store.folders()
        try:
            self._snapshot = self._journal.commit(
                snapshot, lambda latest: self._review(latest, folders, now, in_use)
            )
        except FullError:
            self._unnamed = {} if snapshot.damaged else {f: since.get(f, now) for f in loose}
            raise
        self._unnamed = {}

    def _review(
        self, snapshot: RegistrySnapshot, folders: set[str], now: float, in_use: Set[str]
    ) -> Change:
        left = {key: startup_set.expires - now for key, startup_set in snapshot.launches.items()}
        own_left = left.pop(self._startup_key, self._grace)
        # If we have not run for a while, neither may they have: the machine was suspended.
        awake = own_left > self._grace / 2
        loose, since = _loose(snapshot, folders, in_use), now
        newly_loose = sorted(loose - snapshot.unnamed.keys())
        if snapshot.damaged and newly_loose:
            since += SALVAGE_DAYS * 86_400
            logger.warning(
                "The damaged catalogue names none of these, which are kept for %d days: %s",
                SALVAGE_DAYS,
                ", ".join(map(self._store.location, newly_loose)),
            )
        return Change(
            renewals={self._startup_key: now + self._grace}
            if own_left < 0.75 * self._grace
            else {},
            launches={key: None for key, seconds in left.items() if awake and seconds < 0},
            unnamed=dict.fromkeys(newly_loose, since)
            | dict.fromkeys(sorted(snapshot.unnamed.keys() - loose)),
            handled_damage=tuple(sorted(snapshot.damaged)),
        )


def _loose(snapshot: RegistrySnapshot, folders: set[str], in_use: Set[str]) -> set[str]:
    """The folders that no name and no open request needs."""
    unnamed = folders - {record.folder for record in snapshot.records()}
    return {folder for folder in unnamed if digest_in(folder) not in in_use}
