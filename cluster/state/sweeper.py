"""Garbage collection for the state dir: unreferenced adapter files and expired start-up sets."""

import asyncio
import time
from collections.abc import Callable, Iterable, Set

from cluster.config import ServiceConfig
from cluster.logs import logger
from cluster.state.journal import Journal
from cluster.state.snapshot import Change, RegistrySnapshot
from cluster.state.storage import FullError, StateError, open_storage
from cluster.state.store import Store, digest_in

# After damage to the registry, unreferenced folders are kept for this many more days, because their
# names may have been lost in the damage.
SALVAGE_DAYS = 30


class Sweeper:
    """Deletes the adapter folders that nothing has referred to for `grace` seconds.

    Each controller and each offline `LLM` runs one. It also renews the lease (`StartupSet.expires`)
    of its own service's start-up set, and removes other sets whose leases have expired.
    """

    def __init__(self, journal: Journal, store: Store, startup_key: str, grace: float) -> None:
        self._journal = journal
        self._store = store
        self._startup_key = startup_key
        self._grace = grace
        self._snapshot = RegistrySnapshot()
        # A stand-in for `RegistrySnapshot.unnamed` while a full disk prevents writing to it.
        self._unnamed: dict[str, float] = {}

    @classmethod
    def of(cls, config: ServiceConfig) -> "Sweeper":
        storage = open_storage(config.state_dir)
        return cls(Journal(storage), Store(storage), config.startup_key, config.state_grace)

    async def run(
        self, in_use: Callable[[], Set[str]], served: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """Sweep periodically on a thread, until cancelled.

        `in_use` and `served` give the arguments of `sweep`, and are called on the event loop.
        """
        while True:
            try:
                await asyncio.to_thread(self.sweep, time.time(), in_use(), frozenset(served()))
            except StateError as error:
                logger.warning("Unused adapter files were not collected: %s", error)
            await asyncio.sleep(min(60, self._grace / 8))

    def sweep(self, now: float, in_use: Set[str], served: Set[str] = frozenset()) -> None:
        """Run one collection at the Unix time `now`. Blocks, and may raise `StateError`.

        `in_use` has the digests of open requests' adapters. Their files are kept, because a request
        uses one version to its end even if the name is unloaded. `served` has the keys of the
        start-up sets that ingresses serve, whose leases are renewed too. After a failed update, the
        old ingresses go on with a set that is not this sweeper's own.
        """
        # Files are deleted before anything is written, since the disk may be full.
        snapshot = self._snapshot = self._journal.read(self._snapshot)
        since = self._unnamed | snapshot.unnamed
        unreferenced = _unreferenced(snapshot, self._store.folders(), in_use)
        self._store.remove(
            folder for folder in unreferenced if now - since.get(folder, now) > self._grace
        )
        folders = self._store.folders()
        try:
            self._snapshot = self._journal.commit(
                snapshot, lambda latest: self._next_change(latest, folders, now, in_use, served)
            )
        except FullError:
            self._unnamed = {} if snapshot.damaged else {f: since.get(f, now) for f in unreferenced}
            raise
        self._unnamed = {}

    def _next_change(
        self,
        snapshot: RegistrySnapshot,
        folders: set[str],
        now: float,
        in_use: Set[str],
        served: Set[str],
    ) -> Change:
        """The change that renews and expires leases, and records the unreferenced folders."""
        lease_left = {
            key: startup_set.expires - now for key, startup_set in snapshot.launches.items()
        }
        held = {key: lease_left.pop(key, self._grace) for key in {self._startup_key, *served}}
        # If this service's own lease is half spent, the machine was probably suspended. Other
        # clusters may then have had no chance to renew theirs, so expire none of them yet.
        may_expire_others = held[self._startup_key] > self._grace / 2
        unreferenced, since = _unreferenced(snapshot, folders, in_use), now
        newly_unreferenced = sorted(unreferenced - snapshot.unnamed.keys())
        if snapshot.damaged and newly_unreferenced:
            since += SALVAGE_DAYS * 86_400
            logger.warning(
                "The damaged registry names none of these, which are kept for %d days: %s",
                SALVAGE_DAYS,
                ", ".join(map(self._store.location, newly_unreferenced)),
            )
        return Change(
            renewals={
                key: now + self._grace for key in sorted(held) if held[key] < 0.75 * self._grace
            },
            launches={
                key: None
                for key, seconds in lease_left.items()
                if may_expire_others and seconds < 0
            },
            unnamed=dict.fromkeys(newly_unreferenced, since)
            | dict.fromkeys(sorted(snapshot.unnamed.keys() - unreferenced)),
            handled_damage=tuple(sorted(snapshot.damaged)),
            versions=dict.fromkeys(sorted(_unloaded(snapshot))),
        )


def _unloaded(snapshot: RegistrySnapshot) -> set[str]:
    """The names that are gone but still have versions, as after an unload by release 0.1."""
    others = (startup_set.names for startup_set in snapshot.launches.values())
    return set(snapshot.versions).difference(snapshot.names, *others)


def _unreferenced(snapshot: RegistrySnapshot, folders: set[str], in_use: Set[str]) -> set[str]:
    """The folders that no record refers to and no open request uses."""
    unnamed = folders - {record.folder for record in snapshot.records()}
    return {folder for folder in unnamed if digest_in(folder) not in in_use}
