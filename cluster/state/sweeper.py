"""Collecting what nothing names any more, once a grace period has passed."""

import asyncio
import logging
import time
from collections.abc import Callable, Set

from cluster.config import ServiceConfig
from cluster.state.journal import Journal
from cluster.state.listing import Change, Listing
from cluster.state.storage import StateError, open_storage
from cluster.state.store import Store

logger = logging.getLogger("polyrank")


class Sweeper:
    """Each controller and `LLM` runs one. It also shows the others that its launch is served."""

    def __init__(self, journal: Journal, store: Store, launch: str, grace: float) -> None:
        self._journal, self._store, self._launch, self._grace = journal, store, launch, grace
        self._listing = Listing()

    @classmethod
    def of(cls, config: ServiceConfig) -> "Sweeper":
        storage = open_storage(config.state_dir)
        return cls(Journal(storage), Store(storage), config.launch, config.state_grace)

    async def run(self, in_use: Callable[[], Set[str]]) -> None:
        while True:
            try:
                await asyncio.to_thread(self.sweep, time.time(), in_use())
            except StateError as error:
                logger.warning("Unused adapter files were not collected: %s", error)
            await asyncio.sleep(min(60, self._grace / 8))

    def sweep(self, now: float, in_use: Set[str]) -> None:
        """`in_use` are the digests of open requests, which keep their version to the end."""
        folders = self._store.folders()
        self._listing = self._journal.commit(
            self._listing, lambda listing: self._review(listing, folders, now, in_use)
        )
        unnamed = self._listing.unnamed.items()
        self._store.remove(folder for folder, since in unnamed if now - since > self._grace)

    def _review(self, listing: Listing, folders: set[str], now: float, in_use: Set[str]) -> Change:
        left = {key: launch.expires - now for key, launch in listing.launches.items()}
        own_left = left.pop(self._launch, self._grace)
        # If we have not run for a while, neither may they have: the machine was suspended.
        awake = own_left > self._grace / 2
        loose = folders - {record.folder for record in listing.records()}
        loose = {folder for folder in loose if folder.partition("-")[0] not in in_use}
        return Change(
            renewals={self._launch: now + self._grace} if own_left < 0.75 * self._grace else {},
            launches={key: None for key, seconds in left.items() if awake and seconds < 0},
            unnamed=dict.fromkeys(sorted(loose - listing.unnamed.keys()), now)
            | dict.fromkeys(sorted(listing.unnamed.keys() - loose)),
        )
