"""Copying an adapter into the state dir, where equal files are stored once."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from cluster.inspection import Inspector, Verdict
from cluster.state.journal import Journal
from cluster.state.listing import Change, Listing, Record
from cluster.state.storage import Storage
from cluster.state.store import Store
from worker.messages import Capacity


class Intake:
    """Threads may share it. What it stores must be named within the grace period."""

    def __init__(self, storage: Storage, inspector: Inspector, grace: float) -> None:
        self._journal, self._store = Journal(storage), Store(storage)
        self._inspector, self._grace = inspector, grace

    def store(
        self,
        source: str,
        folder: Path,
        capacity: Capacity | None,
        listing: Listing,
        present: Iterable[str],
        check: Callable[[Verdict], None] = lambda _: None,
    ) -> Record:
        """A record whose folder is sound. `check` may refuse before anything is kept.

        `present` are the store's folders.
        """
        with self._store.staged(folder) as copy:
            check(verdict := self._inspector.judge(copy, capacity))
            digest, manifest = verdict.digest, verdict.manifest
            twins = sorted(own for own in present if own.startswith(digest))
            sound = (
                f for f in twins if self._keep(f, listing) and self._store.is_sound(f, manifest)
            )
            kept = next(sound, None) or self._store.publish(copy, digest, manifest)
        return Record(digest, kept, source, int(time.time()), notices=verdict.notices)

    def _keep(self, folder: str, known: Listing) -> bool:
        """Start a folder's grace period anew, unless a sweeper may be about to delete it."""

        def decide(listing: Listing) -> Change:
            since = listing.unnamed.get(folder)
            in_time = since is not None and time.time() - since < self._grace / 2
            return Change(unnamed={folder: None} if in_time else {})

        return folder not in self._journal.commit(known, decide).unnamed
