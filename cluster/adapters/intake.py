"""Copying an adapter into the state dir, where equal files are stored once."""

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


class Intake:
    """Threads may share it. What it stores must be named within the grace period."""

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
        """A record whose folder is sound. `check` may refuse before anything is kept.

        `present` are the store's folders.
        """

        def sound_twin(result: ValidationResult) -> str | None:
            check(result)
            twins = sorted(own for own in present if own.startswith(result.digest))
            kept = (own for own in twins if self._keep(own, snapshot))
            return next((own for own in kept if self._store.is_sound(own, result.manifest)), None)

        try:
            with self._store.staged(folder) as copy:
                stored = sound_twin(result := self._validator.validate(copy, capacity))
                stored = stored or self._store.publish(copy, result.digest, result.manifest)
            refill_reserve(self._storage)
        except FullError:  # files that are stored already need no copy
            if not (stored := sound_twin(result := self._validator.validate(folder, capacity))):
                raise
        return AdapterRecord(
            result.digest, stored, source, int(time.time()), notices=result.notices
        )

    def _keep(self, folder: str, known: RegistrySnapshot) -> bool:
        """Start a folder's grace period anew, unless a sweeper may be about to delete it."""

        def decide(snapshot: RegistrySnapshot) -> Change:
            since = snapshot.unnamed.get(folder)
            in_time = since is not None and time.time() - since < self._grace / 2
            return Change(unnamed={folder: None} if in_time else {})

        return folder not in self._journal.commit(known, decide).unnamed
