"""The catalogue as a value, and the changes to it. Their fields are the stored format."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

REMEMBERED_TICKETS = 1000

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class AdapterRecord:
    """One version of an adapter."""

    digest: str
    folder: str  # among the state dir's files
    source: str  # where it came from, for people to read
    created: int
    stamp: str = ""  # of a start-up adapter's source files, to tell at once that they are the same
    notices: tuple[str, ...] = ()  # what its owner should know, though it is served


@dataclass(frozen=True)
class StartupSet:
    """The start-up adapters of some clusters, which hide stored ones and which no others see."""

    names: dict[str, AdapterRecord]
    expires: float  # unless a controller renews it


@dataclass(frozen=True)
class Change:
    """`None` removes a key."""

    names: Mapping[str, AdapterRecord | None] = field(default_factory=dict)
    ousted: Mapping[str, str] = field(default_factory=dict)  # start-up adapters' digests by name
    pins: Mapping[str, bool] = field(default_factory=dict)
    launches: Mapping[str, StartupSet | None] = field(default_factory=dict)
    renewals: Mapping[str, float] = field(default_factory=dict)
    unnamed: Mapping[str, float | None] = field(default_factory=dict)
    mended: Mapping[str, str] = field(default_factory=dict)  # folders, and sound copies of them
    reinstated: tuple[str, ...] = ()  # names with new start-up files, to take out of `overruled`
    handled_damage: tuple[str, ...] = ()  # names to take out of `RegistrySnapshot.damaged`
    ticket: str = ""  # by which its writer knows it


@dataclass(frozen=True)
class RegistrySnapshot:
    number: int = 0  # of the last change
    base: int = 0  # the number of the snapshot that it was read from
    names: dict[str, AdapterRecord] = field(default_factory=dict)
    pinned: frozenset[str] = frozenset()
    launches: dict[str, StartupSet] = field(default_factory=dict)
    unnamed: dict[str, float] = field(default_factory=dict)  # folders, and since when
    tickets: tuple[str, ...] = ()
    # The name and digest of each start-up adapter that was replaced or removed over HTTP.
    overruled: frozenset[tuple[str, str]] = frozenset()
    damaged: frozenset[str] = frozenset()  # catalogue files whose names may have been lost

    def visible(self, startup_key: str) -> dict[str, AdapterRecord]:
        own = self.launches.get(startup_key)
        names = own.names if own else {}
        return names | self.names | names  # they come first, and win

    def records(self) -> Iterator[AdapterRecord]:
        yield from self.names.values()
        for startup_set in self.launches.values():
            yield from startup_set.names.values()

    def moves_to(self, sound: Iterable[AdapterRecord]) -> dict[str, str]:
        """A `Change.mended` that points every name of these adapters at their sound folders."""
        folders = {record.digest: record.folder for record in sound}
        moves = {r.folder: folders[r.digest] for r in self.records() if r.digest in folders}
        return {old: new for old, new in moves.items() if old != new}

    def after(self, change: Change) -> "RegistrySnapshot":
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
            for name in _same(startup_set.names, change.ousted)
        }
        named = [*change.names.values(), *(r for new in starting for r in new.names.values())]
        in_use_again = dict.fromkeys(record.folder for record in named if record)
        unpinned = {name for name, pinned in change.pins.items() if not pinned}
        return replace(
            self,
            number=self.number + 1,
            names=_merged(_mended(self.names, change.mended), change.names),
            pinned=self.pinned.union(change.pins) - unpinned,
            launches=_merged(launches, change.launches),
            unnamed=_merged(self.unnamed, {**change.unnamed, **in_use_again}),
            tickets=(*self.tickets, change.ticket)[-REMEMBERED_TICKETS:],
            overruled=frozenset(own for own in self.overruled if own[0] not in change.reinstated)
            | overruled,
            damaged=self.damaged.difference(change.handled_damage),
        )


def _same(names: dict[str, AdapterRecord], ousted: Mapping[str, str]) -> list[str]:
    """Another cluster's adapter of the same name stays, unless it is the very same adapter."""
    return [name for name in ousted if name in names and names[name].digest == ousted[name]]


def _without(
    names: dict[str, AdapterRecord], ousted: Mapping[str, str]
) -> dict[str, AdapterRecord]:
    return _merged(names, dict.fromkeys(_same(names, ousted)))


def _mended(names: dict[str, AdapterRecord], copies: Mapping[str, str]) -> dict[str, AdapterRecord]:
    if not copies:
        return names
    return {name: replace(r, folder=copies.get(r.folder, r.folder)) for name, r in names.items()}


def _merged(old: dict[str, Value], edits: Mapping[str, Value | None]) -> dict[str, Value]:
    new = dict(old)
    for key, value in edits.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = value
    return new
