"""Bringing the adapters that are named at start-up into the state dir."""

import hashlib
import logging
import secrets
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
START_SECONDS = 600  # for a controller to start, and to take over the renewing of its launch


class Source(NamedTuple):
    given: str
    folder: Path


def record_launch(
    storage: Storage,
    sources: Mapping[str, Source],
    inspector: Inspector,
    capacity: Capacity | None,
    grace: float,
) -> str:
    """Store the start-up adapters and name them all at once. Returns the key of that launch."""
    journal, store = Journal(storage), Store(storage)
    listing, present = journal.read(), store.folders()
    stored = [record for record in listing.records() if record.folder in present]
    by_stamp = {record.stamp: record for record in stored}
    by_digest = {record.digest: record.folder for record in stored}

    def take_in(name: str) -> Record | str:
        source = sources[name]
        try:
            if known := by_stamp.get(stamp := _stamp(source.folder)):
                return replace(known, source=source.given)
            with store.staged(source.folder) as copy:
                verdict = inspector.judge(copy, capacity)
                if (digest := verdict.digest) not in by_digest:
                    by_digest[digest] = store.publish(copy, digest, verdict.manifest)
            return Record(digest, by_digest[digest], source.given, int(time.time()), stamp)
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
    return _name(journal, listing, Launch(names, time.time() + max(grace, START_SECONDS)))


def _name(journal: Journal, listing: Listing, launch: Launch) -> str:
    """An equal launch is shared, so that restarts do not grow the catalogue. None is changed."""
    keys, own = [], _digests(launch)

    def decide(listing: Listing) -> Change:
        shareable = {} if own.keys() & listing.names.keys() else listing.launches
        equal = (key for key, other in shareable.items() if _digests(other) == own)
        keys.append(key := next(equal, secrets.token_hex(8)))
        expires = max(launch.expires, listing.launches.get(key, launch).expires)
        return Change(launches={key: replace(launch, expires=expires)})

    journal.commit(listing, decide)
    return keys[-1]


def _digests(launch: Launch) -> dict[str, str]:
    return {name: record.digest for name, record in launch.names.items()}


def refusal(name: str, error: Exception) -> str:
    return f"the adapter {name!r} is refused: {error}"


def _keep(records: Iterable[Record]) -> Callable[[Listing], Change]:
    """Start their grace period anew, or another cluster might collect them before we name them."""
    folders = {record.folder for record in records}
    return lambda listing: Change(unnamed=dict.fromkeys(listing.unnamed.keys() & folders))


def _stamp(folder: Path) -> str:
    """It changes with any write to the files, since no program can set a file's ctime."""
    stats = [(file.name, file.stat()) for file in adapter_files(folder)]
    facts = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
