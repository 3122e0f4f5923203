"""The registry's data: a `RegistrySnapshot`, and the `Change` that leads to the next one.

`encoding.py` stores these dataclasses as JSON, so their field names must not change.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

MAX_TICKETS = 1000  # the length limit of `RegistrySnapshot.tickets`
# A name in the registry is a shared adapter's name, or a tenant's name, this character and the name
# of the tenant's adapter. An adapter's own name is printable, so it cannot hold a tab.
SEPARATOR = "\t"

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class AdapterRecord:
    """One stored version of an adapter."""

    digest: str  # the hash of its files, which identifies the version
    folder: str  # the name of its folder in the `Store`
    source: str  # where it was loaded from; only for display
    created: int  # when it was loaded, in Unix seconds
    # For a start-up adapter, hashes of the file stats of its source and its stored copy. If they
    # are the same at the next start, the files are not copied or hashed again.
    stamp: str = ""
    notices: tuple[str, ...] = ()  # warnings from validation, which do not prevent serving it
    size: int = 0  # the bytes of its files; 0 if release 0.1 wrote the record


@dataclass(frozen=True)
class StartupSet:
    """The start-up adapters of a service. Services with equal start-up adapters share one set.

    Only those services see the set. For them, it hides adapters of the same names that were loaded
    at run time.
    """

    names: dict[str, AdapterRecord]  # by adapter name
    expires: float  # Unix time after which it may be removed; its services' sweepers renew it


@dataclass(frozen=True)
class Change:
    """One atomic edit of the registry. In a mapping, the value `None` removes the key."""

    # Names to load, replace or unload at run time.
    names: Mapping[str, AdapterRecord | None] = field(default_factory=dict)
    # The digest that each replaced or unloaded name had. A start-up adapter with that name and
    # digest is removed from every start-up set, and added to `RegistrySnapshot.overruled`.
    ousted: Mapping[str, str] = field(default_factory=dict)
    pins: Mapping[str, bool] = field(default_factory=dict)  # names to pin or unpin
    # Edits to `RegistrySnapshot.versions`.
    versions: Mapping[str, tuple[AdapterRecord, ...] | None] = field(default_factory=dict)
    # Start-up sets to add or remove, by key.
    launches: Mapping[str, StartupSet | None] = field(default_factory=dict)
    # New expiry times of start-up sets, by key.
    renewals: Mapping[str, float] = field(default_factory=dict)
    # Edits to `RegistrySnapshot.unnamed`.
    unnamed: Mapping[str, float | None] = field(default_factory=dict)
    # Folders to replace in every record, each with an intact copy of the same adapter.
    mended: Mapping[str, str] = field(default_factory=dict)
    # Names to remove from `RegistrySnapshot.overruled`, because they are start-up adapters again.
    reinstated: tuple[str, ...] = ()
    handled_damage: tuple[str, ...] = ()  # paths to remove from `RegistrySnapshot.damaged`
    ticket: str = ""  # a random id, by which the writer tells that its change was committed


@dataclass(frozen=True)
class RegistrySnapshot:
    """The whole registry after some change. Treat it as immutable; `after` returns the next one."""

    number: int = 0  # the number of the last change that it includes
    base: int = 0  # the number of the snapshot file that it builds on
    # The adapters that were loaded at run time, by name. Every service on the state dir sees them.
    names: dict[str, AdapterRecord] = field(default_factory=dict)
    pinned: frozenset[str] = frozenset()  # adapter names
    launches: dict[str, StartupSet] = field(default_factory=dict)  # start-up sets by key
    # Stored folders that no record refers to, each with the Unix time at which its grace period
    # starts. The sweeper deletes a folder when that period ends.
    unnamed: dict[str, float] = field(default_factory=dict)
    tickets: tuple[str, ...] = ()  # the `Change.ticket` of the latest changes
    # The name and digest of each start-up adapter that was replaced or removed over HTTP. A
    # restarted server leaves these out.
    overruled: frozenset[tuple[str, str]] = frozenset()
    # Paths of registry files that could not be read, so that adapter names may have been lost. The
    # sweeper then keeps unreferenced folders for longer.
    damaged: frozenset[str] = frozenset()
    # The kept versions of each name that was loaded at run time, newest first.
    versions: dict[str, tuple[AdapterRecord, ...]] = field(default_factory=dict)

    def visible(self, startup_key: str) -> dict[str, AdapterRecord]:
        """The adapters, by name, of the service whose start-up set has this key."""
        startup_set = self.launches.get(startup_key)
        names = startup_set.names if startup_set else {}
        return names | self.names | names  # start-up adapters are listed first, and take precedence

    def records(self) -> Iterator[AdapterRecord]:
        """Every record, including kept versions and those of all start-up sets."""
        yield from self.names.values()
        yield from chain.from_iterable(self.versions.values())
        for startup_set in self.launches.values():
            yield from startup_set.names.values()

    def folder_replacements(self, sound: Iterable[AdapterRecord]) -> dict[str, str]:
        """A `Change.mended` that moves every record of these adapters to the folder in `sound`.

        The caller must have checked that those folders are intact.
        """
        folders = {record.digest: record.folder for record in sound}
        moves = {r.folder: folders[r.digest] for r in self.records() if r.digest in folders}
        return {old: new for old, new in moves.items() if old != new}

    def after(self, change: Change) -> "RegistrySnapshot":
        """The snapshot that results from applying `change` to this one."""
        starting = [startup_set for startup_set in change.launches.values() if startup_set]
        launches = {
            key: StartupSet(
                _mended(_without(startup_set.names, change.ousted), change.mended),
                max(startup_set.expires, change.renewals.get(key, 0)),
            )
            for key, startup_set in self.launches.items()
        }
        overruled = {
            (name, change.ousted[name])
            for startup_set in self.launches.values()
            for name in _matching_names(startup_set.names, change.ousted)
        }
        named = [*change.names.values(), *(r for new in starting for r in new.names.values())]
        named += chain.from_iterable(kept or () for kept in change.versions.values())
        in_use_again = dict.fromkeys(record.folder for record in named if record)
        unpinned = {name for name, pinned in change.pins.items() if not pinned}
        return replace(
            self,
            number=self.number + 1,
            names=_merged(_mended(self.names, change.mended), change.names),
            pinned=self.pinned.union(change.pins) - unpinned,
            launches=_merged(launches, change.launches),
            unnamed=_merged(self.unnamed, {**change.unnamed, **in_use_again}),
            tickets=(*self.tickets, change.ticket)[-MAX_TICKETS:],
            overruled=frozenset(pair for pair in self.overruled if pair[0] not in change.reinstated)
            | overruled,
            damaged=self.damaged.difference(change.handled_damage),
            versions=_merged(_mended_versions(self.versions, change.mended), change.versions),
        )


def _matching_names(names: dict[str, AdapterRecord], ousted: Mapping[str, str]) -> list[str]:
    """The names in `ousted` that have the same digest in `names`.

    Digests are compared so that another cluster's different adapter of the same name is kept.
    """
    return [name for name in ousted if name in names and names[name].digest == ousted[name]]


def _without(
    names: dict[str, AdapterRecord], ousted: Mapping[str, str]
) -> dict[str, AdapterRecord]:
    return _merged(names, dict.fromkeys(_matching_names(names, ousted)))


def _mended(names: dict[str, AdapterRecord], copies: Mapping[str, str]) -> dict[str, AdapterRecord]:
    if not copies:
        return names
    return {name: _moved(record, copies) for name, record in names.items()}


def _mended_versions(
    versions: dict[str, tuple[AdapterRecord, ...]], copies: Mapping[str, str]
) -> dict[str, tuple[AdapterRecord, ...]]:
    if not copies:
        return versions
    return {name: tuple(_moved(own, copies) for own in kept) for name, kept in versions.items()}


def _moved(record: AdapterRecord, copies: Mapping[str, str]) -> AdapterRecord:
    return replace(record, folder=copies[record.folder]) if record.folder in copies else record


def _merged(old: dict[str, Value], edits: Mapping[str, Value | None]) -> dict[str, Value]:
    """A copy of `old` with `edits` applied, where `None` removes a key."""
    new = dict(old)
    for key, value in edits.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = value
    return new
