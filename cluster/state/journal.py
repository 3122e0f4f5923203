"""The catalogue as numbered files, for any number of writers and with no lock.

A change takes the next number by creating that file exclusively, so writers agree on one order
and none undoes another. A snapshot replaces all the files up to its number.

A damaged change is skipped. A snapshot holds every name, so each is written twice.
"""

import logging
import re
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot
from cluster.state.storage import StateError, Storage

logger = logging.getLogger("polyrank")

FOLDER = "catalogue"
FILE = re.compile(r"(?P<number>\d{12})\.(?P<kind>change|snapshot|spare)\.json")
SEAL = re.compile(rb'\{"crc32":"\w{8}",')
WHOLE = "snapshot", "spare"  # the kinds of file that hold the whole catalogue
CHANGES, SNAPSHOTS, RECORDS = (
    TypeAdapter(Change),
    TypeAdapter(RegistrySnapshot),
    TypeAdapter(AdapterRecord),
)


class _LostError(StateError):
    pass


class Journal:
    """It keeps no state of its own, so threads may share it."""

    def __init__(self, storage: Storage, changes_per_snapshot: int = 100) -> None:
        self._storage, self._changes_per_snapshot = storage, changes_per_snapshot

    def read(self, known: RegistrySnapshot | None = None) -> RegistrySnapshot:
        """The catalogue as it is now. Only what has been written since `known` is read."""
        snapshot, puzzled_by = known or RegistrySnapshot(), None
        while True:
            files = self._files()
            last = max((number for number, _ in files), default=0)
            base = max((number for number, kind in files if kind in WHOLE), default=0)
            # A slow writer may reuse a number that a snapshot freed. So what we read holds only
            # once a later look shows no newer snapshot.
            if (base, last) == (snapshot.base, snapshot.number):
                return snapshot
            # A file that is missing from the same list twice was not removed by a snapshot.
            is_settled = files == puzzled_by
            try:
                snapshot = self._catch_up(snapshot, base, last, is_settled)
            except FileNotFoundError as error:
                if is_settled:
                    raise _LostError(
                        f"the catalogue in {self._storage.location} has lost its latest files"
                    ) from error
                puzzled_by = files

    def commit(
        self, known: RegistrySnapshot, decide: Callable[[RegistrySnapshot], Change]
    ) -> RegistrySnapshot:
        """Make the change that `decide` wants of the latest catalogue. It may be asked again."""
        ticket, snapshot, is_large = secrets.token_hex(8), self._read_or_restore(known), False
        while ticket not in snapshot.tickets:
            if (change := decide(snapshot)) == Change():
                return snapshot
            is_large = bool(change.launches)
            data = CHANGES.dump_json(replace(change, ticket=ticket), exclude_defaults=True)
            with suppress(FileExistsError):
                self._storage.create(_path(snapshot.number + 1, "change"), _sealed(data))
            snapshot = self.read(snapshot)
        if is_large or snapshot.number - snapshot.base >= self._changes_per_snapshot:
            with suppress(OSError):  # the change stands, and the next writer will try again
                snapshot = self._compact(snapshot)
        return snapshot

    def _read_or_restore(self, known: RegistrySnapshot) -> RegistrySnapshot:
        """If the latest files were deleted after we had read them, write what they held again."""
        try:
            return self.read(known)
        except _LostError:
            if not self._files():  # the disk may only be unmounted
                raise
            with suppress(FileExistsError):
                self._compact(known)
            return self.read()

    def _catch_up(
        self, snapshot: RegistrySnapshot, base: int, last: int, is_settled: bool
    ) -> RegistrySnapshot:
        if base > snapshot.base:
            snapshot = self._read_snapshot(base, is_settled)
        elif base < snapshot.base or last < snapshot.number:
            raise FileNotFoundError
        for number in range(snapshot.number + 1, last + 1):
            path = _path(number, "change")
            try:
                snapshot = snapshot.after(
                    CHANGES.validate_json(_checked(self._read(path, is_settled)))
                )
            except ValueError:
                self._report(path, "the one change that it held is lost")
                snapshot = replace(snapshot, number=number, damaged=snapshot.damaged | {path})
        return snapshot

    def _read_snapshot(self, number: int, is_settled: bool) -> RegistrySnapshot:
        path, copies = _path(number, "snapshot"), []
        for kind in WHOLE:
            copies.append(self._read(_path(number, kind), is_settled))
            with suppress(ValueError):
                snapshot = SNAPSHOTS.validate_json(_checked(copies[-1]))
                if kind == "spare":
                    self._report(path, "its spare copy is used, and nothing is lost")
                return replace(snapshot, number=number, base=number)
        names = _salvaged(max(copies, key=len))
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
        compacted = replace(snapshot, base=snapshot.number)
        data = _sealed(SNAPSHOTS.dump_json(compacted))
        self._storage.create(_path(compacted.base, "snapshot"), data)
        covered = [file for file in self._files() if file < (compacted.base, "snapshot")]
        self._storage.remove([_path(*file) for file in sorted(covered)])
        self._storage.create(_path(compacted.base, "spare"), data)
        return compacted

    def _files(self) -> set[tuple[int, str]]:
        matches = map(FILE.fullmatch, self._storage.children(FOLDER))
        return {(int(match["number"]), match["kind"]) for match in matches if match}

    def _report(self, path: str, outcome: str) -> None:
        logger.warning("%s/%s is damaged or missing; %s", self._storage.location, path, outcome)


def _sealed(data: bytes) -> bytes:
    """A JSON object with a first field that holds the checksum of all the rest."""
    return b'{"crc32":"%08x",%s' % (zlib.crc32(data[1:]), data[1:])


def _checked(data: bytes) -> bytes:
    """Raises `ValueError`. A file of release 0.1 has no checksum."""
    if (seal := SEAL.match(data)) and _sealed(b"{" + data[seal.end() :]) != data:
        raise ValueError("the checksum differs")
    return data


def _salvaged(data: bytes) -> dict[str, AdapterRecord]:
    """The stored adapters that a snapshot names before the point where it is cut off."""
    names = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for name, fields in from_json(data.rstrip(b"\0"), allow_partial=True)["names"].items():
            with suppress(ValidationError):
                names[name] = RECORDS.validate_python(fields)
    return names


def _path(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:012}.{kind}.json"
