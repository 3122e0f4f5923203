"""The catalogue as numbered files, for any number of writers and with no lock.

A change takes the next number by creating that file exclusively, so writers agree on one order
and none undoes another. A snapshot replaces all the files up to its number.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from cluster.state.listing import Change, Listing
from cluster.state.storage import StateError, Storage

FOLDER = "catalogue"
FILE = re.compile(r"(?P<number>\d{12})\.(?P<kind>change|snapshot)\.json")
CHANGES, SNAPSHOTS = TypeAdapter(Change), TypeAdapter(Listing)

Stored = TypeVar("Stored")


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
            base = max((number for number, kind in files if kind == "snapshot"), default=0)
            # A slow writer may reuse a number that a snapshot freed. So what we read holds only
            # once a later look shows no newer snapshot.
            if (base, last) == (listing.base, listing.number):
                return listing
            try:
                listing = self._catch_up(listing, base, last)
            except FileNotFoundError as error:
                if files == puzzled_by:  # so it was no snapshot that removed the file
                    raise self._damaged("some of its files are missing") from error
                puzzled_by = files

    def commit(self, known: Listing, decide: Callable[[Listing], Change]) -> Listing:
        """Make the change that `decide` wants of the latest catalogue. It may be asked again."""
        ticket, listing, is_large = secrets.token_hex(8), self.read(known), False
        while ticket not in listing.tickets:
            if (change := decide(listing)) == Change():
                return listing
            is_large = bool(change.launches)
            data = CHANGES.dump_json(replace(change, ticket=ticket), exclude_defaults=True)
            with suppress(FileExistsError):
                self._storage.create(_path(listing.number + 1, "change"), data)
            listing = self.read(listing)
        if is_large or listing.number - listing.base >= self._changes_per_snapshot:
            with suppress(OSError):  # the change stands, and the next writer will try again
                listing = self._compact(listing)
        return listing

    def _catch_up(self, listing: Listing, base: int, last: int) -> Listing:
        if base > listing.base:
            listing = self._load(SNAPSHOTS, _path(base, "snapshot"))
        elif base < listing.base or last < listing.number:
            raise FileNotFoundError
        for number in range(listing.number + 1, last + 1):
            listing = listing.after(self._load(CHANGES, _path(number, "change")))
        return listing

    def _compact(self, listing: Listing) -> Listing:
        snapshot = replace(listing, base=listing.number)
        self._storage.create(_path(snapshot.base, "snapshot"), SNAPSHOTS.dump_json(snapshot))
        covered = [file for file in self._files() if file < (snapshot.base, "snapshot")]
        self._storage.remove([_path(*file) for file in sorted(covered)])
        return snapshot

    def _files(self) -> set[tuple[int, str]]:
        matches = map(FILE.fullmatch, self._storage.children(FOLDER))
        return {(int(match["number"]), match["kind"]) for match in matches if match}

    def _load(self, kind: TypeAdapter[Stored], path: str) -> Stored:
        try:
            return kind.validate_json(self._storage.read(path))
        except ValidationError as error:
            raise self._damaged(f"{path}: {error.errors()[0]['msg']}") from error

    def _damaged(self, cause: str) -> StateError:
        return StateError(f"the catalogue in {self._storage.location} is damaged: {cause}")


def _path(number: int, kind: str) -> str:
    return f"{FOLDER}/{number:012}.{kind}.json"
