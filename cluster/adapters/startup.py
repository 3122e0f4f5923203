"""Bringing the adapters that are named at start-up into the state dir."""

import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cluster.adapters.intake import Intake
from cluster.adapters.validation import AdapterValidator
from cluster.state.journal import FOLDER as CATALOGUE
from cluster.state.journal import Journal
from cluster.state.reserve import release_reserve
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot, StartupSet
from cluster.state.storage import FullError, StateError, Storage, is_remote
from cluster.state.store import MANIFEST, Store
from lora.checkpoint.files import stamp_of
from lora.checkpoint.folder import adapter_files
from lora.checkpoint.refusal import RefusedError
from worker.messages import Capacity

logger = logging.getLogger("polyrank")

THREADS = 4  # copying, hashing and waiting for the disk all run beside each other
REPORT_SECONDS = 10
START_SECONDS = 600  # for a controller to start, and to take over the renewing of its launch
SHOWN_NAMES = 3
NO_ADAPTERS = "empty"  # the key of a launch with no start-up adapter
UNSEEN = "remote"  # in place of the stamp of a copy in a bucket


class Source(NamedTuple):
    given: str
    folder: Path


def register_startup_adapters(
    storage: Storage,
    sources: Mapping[str, Source],
    validator: AdapterValidator,
    capacity: Capacity | None,
    grace: float,
    is_server: bool,
) -> str:
    """Store the start-up adapters and name them all at once. Returns the key of that launch.

    A server restarts with the same flags, so it leaves out those that were replaced or removed
    over HTTP. A batch or a script gets all that it names.
    """
    journal, store, intake = Journal(storage), Store(storage), Intake(storage, validator, grace)
    snapshot, present = journal.read(), store.folders()
    if present and snapshot.number == 0:
        logger.warning("%s/%s is empty or missing", storage.location, CATALOGUE)
        snapshot = replace(snapshot, damaged=frozenset([CATALOGUE]))
    by_source = {record.stamp.partition("/")[0]: record for record in snapshot.records()}

    def take_in(name: str) -> AdapterRecord | str:
        given, folder = sources[name]
        try:
            source_stamp = stamp_of(adapter_files(folder))
            known = by_source.get(source_stamp)
            if (
                known
                and known.folder in present
                and known.stamp == _stamp(source_stamp, store, known)
            ):
                return replace(known, source=given)
            record = intake.store(given, folder, capacity, snapshot, present.copy())
            present.add(record.folder)
            return replace(record, stamp=_stamp(source_stamp, store, record))
        except StateError:
            raise
        except (RefusedError, OSError) as error:
            return refusal(name, error)

    names, problems = dict[str, AdapterRecord](), []
    threads, reported = ThreadPoolExecutor(THREADS), time.monotonic()
    try:
        for name, outcome in zip(sources, threads.map(take_in, sources), strict=True):
            if isinstance(outcome, str):
                problems.append(outcome)
            else:
                names[name] = outcome
            if time.monotonic() > reported + REPORT_SECONDS:
                logger.info("Stored %d of %d adapters", len(names), len(sources))
                snapshot, reported = (
                    journal.commit(snapshot, _keep(names.values())),
                    time.monotonic(),
                )
    finally:
        threads.shutdown(cancel_futures=True)
    if problems:
        raise ValueError("\n".join(problems))

    snapshot = journal.read(snapshot)
    overruled = snapshot.overruled if is_server else frozenset()
    in_force = {name: r for name, r in names.items() if (name, r.digest) not in overruled}
    _report(names, in_force, snapshot)
    startup_set = StartupSet(in_force, time.time() + max(grace, START_SECONDS))
    reinstated = tuple(sorted({name for name, _ in overruled} & in_force.keys()))
    while True:
        try:
            return _name(journal, snapshot, startup_set, reinstated)
        except FullError:  # a server must start, so that its adapters can be removed
            if key := _equal_launch(snapshot, startup_set):
                return key
            if not release_reserve(storage):
                raise


def refusal(name: str, error: Exception) -> str:
    return f"the adapter {name!r} is refused: {error}"


def _equal_launch(snapshot: RegistrySnapshot, startup_set: StartupSet) -> str | None:
    equal = (
        key for key, other in snapshot.launches.items() if _digests(other) == _digests(startup_set)
    )
    return next(equal, None if startup_set.names else NO_ADAPTERS)


def _name(
    journal: Journal,
    snapshot: RegistrySnapshot,
    startup_set: StartupSet,
    reinstated: tuple[str, ...],
) -> str:
    """An equal launch is shared, so that restarts do not grow the catalogue. None is changed."""
    keys = []

    def decide(snapshot: RegistrySnapshot) -> Change:
        keys.append(key := _equal_launch(snapshot, startup_set) or secrets.token_hex(8))
        expires = max(startup_set.expires, snapshot.launches.get(key, startup_set).expires)
        mended = snapshot.moves_to(
            r for r in startup_set.names.values() if not r.stamp.endswith(UNSEEN)
        )
        launches = {key: replace(startup_set, expires=expires)}
        return Change(launches=launches, mended=mended, reinstated=reinstated)

    journal.commit(snapshot, decide)
    return keys[-1]


def _report(
    named: dict[str, AdapterRecord], in_force: dict[str, AdapterRecord], snapshot: RegistrySnapshot
) -> None:
    """Log which version of each name is in force where there are two, and each notice once."""
    by_notice = defaultdict(list)
    for name, record in named.items():
        stored = snapshot.names.get(name)
        if name in in_force:
            hides = stored and stored.digest != record.digest
            notices = ["the start-up adapter is in force, and hides a stored one"] * bool(hides)
            notices += record.notices
        elif stored:
            notices = ["it was replaced over HTTP, so the stored adapter is in force"]
        else:
            notices = ["it was removed over HTTP, so it is not served until it is added again"]
        for notice in notices:
            by_notice[notice].append(name)
    for notice, names in by_notice.items():
        more = f" and {len(names) - SHOWN_NAMES} more" * (len(names) > SHOWN_NAMES)
        logger.warning("%s%s: %s", ", ".join(names[:SHOWN_NAMES]), more, notice)


def _digests(startup_set: StartupSet) -> dict[str, str]:
    return {name: record.digest for name, record in startup_set.names.items()}


def _keep(records: Iterable[AdapterRecord]) -> Callable[[RegistrySnapshot], Change]:
    """Start their grace period anew, or another cluster might collect them before we name them."""
    folders = {record.folder for record in records}
    return lambda snapshot: Change(unnamed=dict.fromkeys(snapshot.unnamed.keys() & folders))


def _stamp(source_stamp: str, store: Store, record: AdapterRecord) -> str:
    """It changes with any write to the source, or to a stored copy that is not in a bucket."""
    copy, copy_stamp = store.location(record.folder), UNSEEN
    if not is_remote(copy):
        copy_stamp = "damaged"
        with suppress(RefusedError, FileNotFoundError):
            copy_stamp = stamp_of([*adapter_files(Path(copy)), Path(copy, MANIFEST)])
    return f"{source_stamp}/{copy_stamp}"
