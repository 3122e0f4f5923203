"""The registry's stored form: a log of numbered files that many writers share without a lock.

A writer commits a change by creating the file with the next number exclusively. So all writers
agree on one order, and none overwrites another. From time to time a snapshot file replaces all the
files up to its number.

A damaged change file is skipped. A damaged snapshot could lose every name, so each snapshot is also
written to a spare file.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from cluster.logs import logger
from cluster.state.encoding import decode_change, decode_snapshot, encode, salvage_names
from cluster.state.snapshot import Change, RegistrySnapshot
from cluster.state.storage import StateError, Storage

FOLDER = "catalogue"  # the registry's folder in the state dir; the name is part of the format
FILE = re.compile(r"(?P<number>\d{12})\.(?P<kind>change|snapshot|spare)\.json")
WHOLE = "snapshot", "spare"  # the kinds of file that contain the whole registry


class _LostError(StateError):
    """The registry's newest files have been deleted from the storage."""


class Journal:
    """Reads and changes the stored registry. Its methods block, and may raise `StateError`.

    It has no mutable state, so threads may share it.
    """

    def __init__(self, storage: Storage, changes_per_snapshot: int = 100) -> None:
        self._storage, self._changes_per_snapshot = storage, changes_per_snapshot

    def read(self, known: RegistrySnapshot | None = None) -> RegistrySnapshot:
        """Return the current registry. Only the files written since `known` are read."""
        snapshot, files_at_last_failure = known or RegistrySnapshot(), None
        while True:
            files = self._files()
            last = max((number for number, _ in files), default=0)
            base = max((number for number, kind in files if kind in WHOLE), default=0)
            # A slow writer may create a change file under a number that compaction has freed. So
            # what was read is valid only once a later listing shows no newer snapshot.
            if (base, last) == (snapshot.base, snapshot.number):
                return snapshot
            # A file may be missing because a compaction has just removed it, but then the listing
            # changes. If a read fails and the listing stays the same, the file is lost.
            is_listing_stable = files == files_at_last_failure
            try:
                snapshot = self._catch_up(snapshot, base, last, is_listing_stable)
            except FileNotFoundError as error:
                if is_listing_stable:
                    raise _LostError(
                        f"the registry in {self._storage.location} has lost its latest files"
                    ) from error
                files_at_last_failure = files

    def commit(
        self, known: RegistrySnapshot, decide: Callable[[RegistrySnapshot], Change]
    ) -> RegistrySnapshot:
        """Apply the change that `decide` returns for the latest registry, and return the result.

        `known` is any earlier snapshot, which saves reading. If another writer commits first,
        `decide` is called again with the newer registry. It may raise to abort, or return an empty
        `Change` to write nothing.
        """
        ticket, snapshot, is_large = secrets.token_hex(8), self._read_or_restore(known), False
        while ticket not in snapshot.tickets:
            if (change := decide(snapshot)) == Change():
                return snapshot
            is_large = bool(change.launches)
            data = encode(replace(change, ticket=ticket))
            with suppress(FileExistsError):
                self._storage.create(_path(snapshot.number + 1, "change"), data)
            snapshot = self.read(snapshot)
        if is_large or snapshot.number - snapshot.base >= self._changes_per_snapshot:
            with suppress(OSError):  # the change stands, and the next writer will try again
                snapshot = self._compact(snapshot)
        return snapshot

    def begin_with(self, snapshot: RegistrySnapshot) -> None:
        """Store a copy of another state dir's registry, where there is none yet."""
        if snapshot.number:
            self._compact(snapshot)

    def _read_or_restore(self, known: RegistrySnapshot) -> RegistrySnapshot:
        """Read the registry. If its newest files were deleted, first restore them from `known`."""
        try:
            return self.read(known)
        except _LostError:
            if not self._files():  # with no files at all, the disk may just be unmounted
                raise
            with suppress(FileExistsError):
                self._compact(known)
            return self.read()

    def _catch_up(
        self, snapshot: RegistrySnapshot, base: int, last: int, is_listing_stable: bool
    ) -> RegistrySnapshot:
        """Advance `snapshot` to change `last`, starting from snapshot file `base` if that is new.

        Raises `FileNotFoundError` if the storage is behind `snapshot`. A missing file raises it
        too, unless `is_listing_stable`, when the file is treated as damaged.
        """
        if base > snapshot.base:
            snapshot = self._read_snapshot(base, is_listing_stable)
        elif base < snapshot.base or last < snapshot.number:
            raise FileNotFoundError
        for number in range(snapshot.number + 1, last + 1):
            path = _path(number, "change")
            try:
                snapshot = snapshot.after(decode_change(self._read(path, is_listing_stable)))
            except ValueError:
                self._report(path, "the one change that it held is lost")
                snapshot = replace(snapshot, number=number, damaged=snapshot.damaged | {path})
        return snapshot

    def _read_snapshot(self, number: int, is_listing_stable: bool) -> RegistrySnapshot:
        """Read a snapshot file, or else its spare, or else the names that can be salvaged."""
        path, copies = _path(number, "snapshot"), []
        for kind in WHOLE:
            copies.append(self._read(_path(number, kind), is_listing_stable))
            with suppress(ValueError):
                snapshot = decode_snapshot(copies[-1])
                if kind == "spare":
                    self._report(path, "its spare copy is used, and nothing is lost")
                return replace(snapshot, number=number, base=number)
        names = salvage_names(max(copies, key=len))
        self._report(path, f"{len(names)} stored adapters could be read from it")
        return RegistrySnapshot(number, number, names, damaged=frozenset([path]))

    def _read(self, path: str, may_be_missing: bool) -> bytes:
        try:
            return self._storage.read(path)
        except FileNotFoundError:
            if may_be_missing:
                return b""
            raise

    def _compact(self, snapshot: RegistrySnapshot) -> RegistrySnapshot:
        """Write `snapshot` and its spare, and delete the files that they replace."""
        compacted = replace(snapshot, base=snapshot.number)
        data = encode(compacted)
        self._storage.create(_path(compacted.base, "snapshot"), data)
        covered = [file for file in self._files() if file < (compacted.base, "snapshot")]
        self._storage.remove([_path(*file) for file in sorted(covered)])
        self._storage.create(_path(compacted.base, "spare"), data)
        return compacted

    def _files(self) -> set[tuple[int, str]]:
        """The number and kind of each file in the registry's folder."""
        matches = map(FILE.fullmatch, self._storage.children(FOLDER))
        return {(int(match["number"]), match["kind"]) for match in matches if match}

    def _report(self, path: str, outcome: str) -> None:
        logger.warning("%s/%s is damaged or missing; %s", self._storage.location, path, outcome)


def _path(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:012}.{kind}.json"
