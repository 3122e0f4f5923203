"""Storing and registering the start-up adapters: those of `--lora-modules` and `--lora-dir`."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cluster.adapters.importer import AdapterImporter
from cluster.adapters.validation import AdapterValidator
from cluster.logs import logger
from cluster.state.journal import FOLDER as REGISTRY_FOLDER
from cluster.state.journal import Journal
from cluster.state.reserve import release_reserve
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot, StartupSet
from cluster.state.storage import FullError, StateError, Storage, is_remote
from cluster.state.store import MANIFEST, Store
from lora.checkpoint.digest import stamp_of
from lora.checkpoint.folder import adapter_files
from lora.checkpoint.refusal import RefusedError
from worker.messages import Capacity

THREADS = 4  # so that copying, hashing and waiting for the disk overlap
REPORT_SECONDS = 10  # between progress messages
# The shortest first lease of a `StartupSet`. A controller must start within it, and then renews it.
START_SECONDS = 600
SHOWN_NAMES = 3  # the most adapter names listed in one warning
NO_ADAPTERS = "empty"  # the key of every `StartupSet` that has no adapters
UNSEEN = "remote"  # replaces the stamp of a stored copy in a bucket, which has no file stats


class Source(NamedTuple):
    """Where a start-up adapter comes from."""

    given: str  # the path or hub id, as the user wrote it
    folder: Path  # the local folder that it resolved to


def register_startup_adapters(
    storage: Storage,
    sources: Mapping[str, Source],
    validator: AdapterValidator,
    capacity: Capacity | None,
    grace: float,
    is_server: bool,
    pinned: Collection[str] = (),
) -> str:
    """Store `sources`, which are by name, and register them as one `StartupSet`. Returns its key.

    An adapter whose files are unchanged since an earlier start is not copied or hashed again.
    `grace` is `--state-grace`, in seconds.

    A server restarts with the same flags, so with `is_server` the adapters that were replaced or
    removed over HTTP are left out. A batch job or a script gets every adapter that it names.
    A server also pins the names in `pinned`, in the same change.

    Raises `ValueError` that lists every refused adapter, or `StateError`.
    """
    journal = Journal(storage)
    store = Store(storage)
    importer = AdapterImporter(storage, validator, grace)
    snapshot, present = journal.read(), store.folders()
    if present and snapshot.number == 0:
        logger.warning("%s/%s is empty or missing", storage.location, REGISTRY_FOLDER)
        snapshot = replace(snapshot, damaged=frozenset([REGISTRY_FOLDER]))
    by_source = {record.stamp.partition("/")[0]: record for record in snapshot.records()}

    def store_adapter(name: str) -> AdapterRecord | str:
        """The adapter's record, or the message that says why it is refused."""
        given, folder = sources[name]
        try:
            source_stamp = stamp_of(adapter_files(folder))
            known = by_source.get(source_stamp)
            is_stored = known and known.folder in present
            if known and is_stored and known.stamp == _stamp(source_stamp, store, known):
                return replace(known, source=given)
            record = importer.store(given, folder, capacity, snapshot, present.copy())
            present.add(record.folder)
            return replace(record, stamp=_stamp(source_stamp, store, record))
        except StateError:
            raise
        except (RefusedError, OSError) as error:
            return refusal(name, error)

    names, problems = dict[str, AdapterRecord](), []
    threads, reported = ThreadPoolExecutor(THREADS), time.monotonic()
    try:
        for name, outcome in zip(sources, threads.map(store_adapter, sources), strict=True):
            if isinstance(outcome, str):
                problems.append(outcome)
            else:
                names[name] = outcome
            if time.monotonic() > reported + REPORT_SECONDS:
                logger.info("Stored %d of %d adapters", len(names), len(sources))
                snapshot = journal.commit(snapshot, _restart_grace_periods(names.values()))
                reported = time.monotonic()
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
    pins = {name: True for name in pinned if is_server and name in in_force}
    while True:
        try:
            return _register(journal, snapshot, startup_set, reinstated, pins)
        # A server must be able to start on a full disk, so that adapters can be removed through it.
        except FullError:
            if key := _equal_set_key(snapshot, startup_set):
                return key
            if not release_reserve(storage):
                raise


def refusal(name: str, error: Exception) -> str:
    """The user's message for a refused start-up adapter."""
    return f"the adapter {name!r} is refused: {error}"


def _equal_set_key(snapshot: RegistrySnapshot, startup_set: StartupSet) -> str | None:
    """The key of a registered set with the same names and digests, if there is one.

    An empty set always has a key, `NO_ADAPTERS` if no other.
    """
    digests = _digests(startup_set)
    equal = (key for key, other in snapshot.launches.items() if _digests(other) == digests)
    return next(equal, None if startup_set.names else NO_ADAPTERS)


def _register(
    journal: Journal,
    snapshot: RegistrySnapshot,
    startup_set: StartupSet,
    reinstated: tuple[str, ...],
    pins: Mapping[str, bool],
) -> str:
    """Commit a start-up set to the registry, and return its key.

    An equal set's key is reused, so that restarts do not grow the registry. A set with other names
    or digests is never overwritten, since another cluster may be serving it.
    """
    keys = []

    def decide(snapshot: RegistrySnapshot) -> Change:
        keys.append(key := _equal_set_key(snapshot, startup_set) or secrets.token_hex(8))
        expires = max(startup_set.expires, snapshot.launches.get(key, startup_set).expires)
        mended = snapshot.folder_replacements(
            r for r in startup_set.names.values() if not r.stamp.endswith(UNSEEN)
        )
        launches = {key: replace(startup_set, expires=expires)}
        return Change(launches=launches, mended=mended, reinstated=reinstated, pins=pins)

    journal.commit(snapshot, decide)
    return keys[-1]


def _report(
    named: dict[str, AdapterRecord], in_force: dict[str, AdapterRecord], snapshot: RegistrySnapshot
) -> None:
    """Log the adapters' warnings, and which version is served where a name has two.

    Adapters with the same message share one line.
    """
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


def _restart_grace_periods(
    records: Iterable[AdapterRecord],
) -> Callable[[RegistrySnapshot], Change]:
    """A `decide` function for `Journal.commit` that restarts these folders' grace periods.

    Otherwise, during a long start-up, another cluster's sweeper might delete the folders before
    they are registered.
    """
    folders = {record.folder for record in records}
    return lambda snapshot: Change(unnamed=dict.fromkeys(snapshot.unnamed.keys() & folders))


def _stamp(source_stamp: str, store: Store, record: AdapterRecord) -> str:
    """The value of `AdapterRecord.stamp`: the source's stamp, a slash, and the stored copy's.

    It changes with any write to the source, or to a stored copy that is not in a bucket.
    """
    copy, copy_stamp = store.location(record.folder), UNSEEN
    if not is_remote(copy):
        copy_stamp = "damaged"
        with suppress(RefusedError, FileNotFoundError):
            copy_stamp = stamp_of([*adapter_files(Path(copy)), Path(copy, MANIFEST)])
    return f"{source_stamp}/{copy_stamp}"
