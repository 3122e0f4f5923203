"""Bringing the adapters that are named at start-up into the state dir."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cluster.inspection import Inspector
from cluster.state.journal import Journal
from cluster.state.listing import Change, Launch, Listing, Record
from cluster.state.storage import StateError, Storage
from cluster.state.store import Store
from lora.folder import adapter_files
from lora.refusal import RefusedError
from worker.messages import Capacity

logger = logging.getLogger("polyrank")

THREADS = 4  # copying, hashing and waiting for the disk all run beside each other
REPORT_SECONDS = 10


class Source(NamedTuple):
    given: str
    folder: Path


def record_launch(
    storage: Storage, sources: Mapping[str, Source], inspector: Inspector, capacity: Capacity | None
) -> str:
    """Store the start-up adapters and name them all at once. Returns the key of that launch."""
    journal, store = Journal(storage), Store(storage)
    listing, present = journal.read(), store.folders()
    stored = [record for record in listing.records() if record.folder in present]
    by_stamp = {record.stamp: record for record in stored}
    by_digest = {record.digest: [record.folder] for record in stored}

    def take_in(name: str) -> Record | str:
        source = sources[name]
        try:
            if known := by_stamp.get(stamp := _stamp(source.folder)):
                return replace(known, source=source.given)
            with store.staged(source.folder) as copy:
                verdict = inspector.judge(copy, capacity)
                digest, named = verdict.digest, by_digest.get(verdict.digest, [])
                folder = store.publish(copy, digest, verdict.manifest, named)
            by_digest[digest] = [folder]
            return Record(digest, folder, source.given, int(time.time()), stamp)
        except StateError:
            raise
        except (RefusedError, OSError) as error:
            return refusal(name, error)

    names, problems, reported = dict[str, Record](), [], time.monotonic()
    threads = ThreadPoolExecutor(THREADS)
    try:
        for name, outcome in zip(sources, threads.map(take_in, sources), strict=True):
            if isinstance(outcome, str):
                problems.append(outcome)
            else:
                names[name] = outcome
            if time.monotonic() > reported + REPORT_SECONDS:
                logger.info("Stored %d of %d adapters", len(names), len(sources))
                listing, reported = journal.commit(listing, _keep(names.values())), time.monotonic()
    finally:
        threads.shutdown(cancel_futures=True)
    if problems:
        raise ValueError("\n".join(problems))
    # Restarts with the same adapters share a key, so the catalogue does not grow with each.
    key = _hash(sorted((name, record.digest) for name, record in names.items()))
    journal.commit(listing, lambda _: Change(launches={key: Launch(names, time.time())}))
    return key


def refusal(name: str, error: Exception) -> str:
    return f"the adapter {name!r} is refused: {error}"


def _keep(records: Iterable[Record]) -> Callable[[Listing], Change]:
    """Start their grace period anew, or another cluster might collect them before we name them."""
    folders = {record.folder for record in records}
    return lambda listing: Change(unnamed=dict.fromkeys(listing.unnamed.keys() & folders))


def _stamp(folder: Path) -> str:
    """It changes with any write to the files, since no program can set a file's ctime."""
    stats = [(file.name, file.stat()) for file in adapter_files(folder)]
    return _hash([(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
