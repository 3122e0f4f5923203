"""Validating an adapter and copying it into the state dir, where equal adapters share one copy."""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from cluster.adapters.validation import AdapterValidator, ValidationResult
from cluster.state.journal import Journal
from cluster.state.reserve import refill_reserve
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot
from cluster.state.storage import FullError, Storage
from cluster.state.store import Store
from worker.messages import Capacity


class AdapterImporter:
    """Validates and stores adapters. Thread-safe.

    The caller must put each returned record in the registry within `grace` seconds, or the sweeper
    may delete its files.
    """

    def __init__(self, storage: Storage, validator: AdapterValidator, grace: float) -> None:
        self._storage, self._journal, self._store = storage, Journal(storage), Store(storage)
        self._validator, self._grace = validator, grace

    def store(
        self,
        source: str,
        folder: Path,
        capacity: Capacity | None,
        snapshot: RegistrySnapshot,
        present: Collection[str],
        check: Callable[[ValidationResult], None] = lambda _: None,
    ) -> AdapterRecord:
        """Validate the adapter in `folder`, and return a record of an intact stored copy.

        `source` is the path or hub id to show to users. `present` is `Store.folders()`; an intact
        copy among those is reused. `check` runs before anything is stored, and may raise to refuse
        the adapter.

        Raises `RefusedError` for an invalid adapter, and `StateError` if it cannot be stored.
        """

        def existing_copy(result: ValidationResult) -> str | None:
            check(result)
            same_digest = sorted(name for name in present if name.startswith(result.digest))
            kept = (name for name in same_digest if self._restart_grace_period(name, snapshot))
            return next(
                (name for name in kept if self._store.is_intact(name, result.manifest)), None
            )

        try:
            with self._store.staged(folder) as copy:
                stored = existing_copy(result := self._validator.validate(copy, capacity))
                stored = stored or self._store.publish(copy, result.digest, result.manifest)
            refill_reserve(self._storage)
        except FullError:  # an adapter that is already stored can still be loaded on a full disk
            if not (stored := existing_copy(result := self._validator.validate(folder, capacity))):
                raise
        size, now = self._store.size(stored), int(time.time())
        return AdapterRecord(result.digest, stored, source, now, notices=result.notices, size=size)

    def _restart_grace_period(self, folder: str, known: RegistrySnapshot) -> bool:
        """Protect a stored folder from the sweeper, and return whether it is safe to reuse.

        It is not if it has been unreferenced for half of the grace period, since a sweeper may be
        about to delete it.
        """

        def decide(snapshot: RegistrySnapshot) -> Change:
            since = snapshot.unnamed.get(folder)
            in_time = since is not None and time.time() - since < self._grace / 2
            return Change(unnamed={folder: None} if in_time else {})

        return folder not in self._journal.commit(known, decide).unnamed
