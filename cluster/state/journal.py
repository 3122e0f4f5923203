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

from cluster.state.snapshot import Change, Listing, Record
from cluster.state.storage import StateError, Storage

logger = logging.getLogger("polyrank")

FOLDER = "catalogue"
FILE = re.compile(r"(?P<number>\d{12})\.(?P<kind>change|snapshot|spare)\.json")
SEAL = re.compile(rb'\{"crc32":"\w{8}",')
WHOLE = "snapshot", "spare"  # the kinds of file that hold the whole catalogue
CHANGES, SNAPSHOTS, RECORDS = TypeAdapter(Change), TypeAdapter(Listing), TypeAdapter(Record)


class _LostError(StateError):
    pass


class Journal:
    """It keeps no state of its own, so threads may share it."""

    def __init__(self, storage: Storage, changes_per_snapshot: int = 100) -> None:
        self._storage, self._changes_per_snapshot = storage, changes_per_snapshot

    def read(self, known: Listing | None = None) -> Listing:
        """The catalogue as it is now. Only what has been written since `known` is read."""
        listing, puzzled_by = known or Listing(), None
        while True:
            files = self._files()
            last = max((number for number, _ in files), default=0)
            base = max((number for number, kind in files if kind in WHOLE), default=0)
            # A slow writer may reuse a number that a snapshot freed. So what we read holds only
            # once a later look shows no newer snapshot.
            if (base, last) == (listing.base, listing.number):
                return listing
            # A file that is missing from the same list twice was not removed by a snapshot.
            is_settled = files == puzzled_by
            try:
                listing = self._catch_up(listing, base, last, is_settled)
            except FileNotFoundError as error:
                if is_settled:
                    raise _LostError(
                        f"the catalogue in {self._storage.location} has lost its latest files"
                    ) from error
                puzzled_by = files

    def commit(self, known: Listing, decide: Callable[[Listing], Change]) -> Listing:
        """Make the change that `decide` wants of the latest catalogue. It may be asked again."""
        ticket, listing, is_large = secrets.token_hex(8), self._read_or_restore(known), False
        while ticket not in listing.tickets:
            if (change := decide(listing)) == Change():
                return listing
            is_large = bool(change.launches)
            data = CHANGES.dump_json(replace(change, ticket=ticket), exclude_defaults=True)
            with suppress(FileExistsError):
                self._storage.create(_path(listing.number + 1, "change"), _sealed(data))
            listing = self.read(listing)
        if is_large or listing.number - listing.base >= self._changes_per_snapshot:
            with suppress(OSError):  # the change stands, and the next writer will try again
                listing = self._compact(listing)
        return listing

    def _read_or_restore(self, known: Listing) -> Listing:
        """If the latest files were deleted after we had read them, write what they held again."""
        try:
            return self.read(known)
        except _LostError:
            if not self._files():  # the disk may only be unmounted
                raise
            with suppress(FileExistsError):
                self._compact(known)
            return self.read()

    def _catch_up(self, listing: Listing, base: int, last: int, is_settled: bool) -> Listing:
        if base > listing.base:
            listing = self._snapshot(base, is_settled)
        elif base < listing.base or last < listing.number:
            raise FileNotFoundError
        for number in range(listing.number + 1, last + 1):
            path = _path(number, "change")
            try:
                listing = listing.after(
                    CHANGES.validate_json(_checked(self._read(path, is_settled)))
                )
            except ValueError:
                self._report(path, "the one change that it held is lost")
                listing = replace(listing, number=number, damaged=listing.damaged | {path})
        return listing

    def _snapshot(self, number: int, is_settled: bool) -> Listing:
        path, copies = _path(number, "snapshot"), []
        for kind in WHOLE:
            copies.append(self._read(_path(number, kind), is_settled))
            with suppress(ValueError):
                listing = SNAPSHOTS.validate_json(_checked(copies[-1]))
                if kind == "spare":
                    self._report(path, "its spare copy is used, and nothing is lost")
                return replace(listing, number=number, base=number)
        names = _salvaged(max(copies, key=len))
        self._report(path, f"{len(names)} stored adapters could be read from it")
        return Listing(number, number, names, damaged=frozenset([path]))

    def _read(self, path: str, may_be_missing: bool) -> bytes:
        try:
            return self._storage.read(path)
        except FileNotFoundError:
            if may_be_missing:
                return b""
            raise

    def _compact(self, listing: Listing) -> Listing:
        snapshot = replace(listing, base=listing.number)
        data = _sealed(SNAPSHOTS.dump_json(snapshot))
        self._storage.create(_path(snapshot.base, "snapshot"), data)
        covered = [file for file in self._files() if file < (snapshot.base, "snapshot")]
        self._storage.remove([_path(*file) for file in sorted(covered)])
        self._storage.create(_path(snapshot.base, "spare"), data)
        return snapshot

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


def _salvaged(snapshot: bytes) -> dict[str, Record]:
    """The stored adapters that a snapshot names before the point where it is cut off."""
    names = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for name, fields in from_json(snapshot.rstrip(b"\0"), allow_partial=True)["names"].items():
            with suppress(ValidationError):
                names[name] = RECORDS.validate_python(fields)
    return names


def _path(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:012}.{kind}.json"
