"""A `Change` and a `RegistrySnapshot` as the JSON of the state dir's format, version 1.

Clusters of two releases share a state dir during an upgrade. Release 0.1 drops the fields that it
does not know when it writes a snapshot, and deletes the files that no record of its own refers to.
It also serves every name to every caller. But it keeps other clusters' start-up sets until they
expire, with their files, and serves none of them. So tenants' adapters and kept versions are stored
as start-up sets that never expire, under keys that no real set has.
"""

import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from cluster.state.snapshot import SEPARATOR, AdapterRecord, Change, RegistrySnapshot, StartupSet

SEAL = re.compile(rb'\{"crc32":"\w{8}",')  # the checksum field at the start of a file
CHANGES = TypeAdapter(Change)
SNAPSHOTS = TypeAdapter(RegistrySnapshot)
RECORDS = TypeAdapter(AdapterRecord)
CURRENT, VERSIONS = "current:", "versions:"  # prefixes that make a set's key from a name
NEVER = 1e18  # as a Unix time

Stored = TypeVar("Stored", Change, RegistrySnapshot)


def encode(value: Change | RegistrySnapshot) -> bytes:
    """JSON whose first field is the CRC-32 of the rest."""
    if isinstance(value, Change):
        return _with_checksum(CHANGES.dump_json(_packed(value), exclude_defaults=True))
    return _with_checksum(SNAPSHOTS.dump_json(_packed(value)))


def decode_change(data: bytes) -> Change:
    """Raises `ValueError` if `data` is damaged."""
    return _unpacked(CHANGES.validate_json(_verify_checksum(data)))


def decode_snapshot(data: bytes) -> RegistrySnapshot:
    """Raises `ValueError` if `data` is damaged."""
    return _unpacked(SNAPSHOTS.validate_json(_verify_checksum(data)))


def salvage_names(data: bytes) -> dict[str, AdapterRecord]:
    """Recover the names that precede the point where a snapshot file is truncated."""
    found: dict[str, Any] = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        parts = from_json(data.rstrip(b"\0"), allow_partial=True)
        found |= parts["names"]
        for key, stored_set in parts["launches"].items():
            if key.startswith(CURRENT):
                found[key.removeprefix(CURRENT)] = stored_set["names"][f"{SEPARATOR}0"]
    names = {}
    for name, fields in found.items():
        with suppress(ValidationError):
            names[name] = RECORDS.validate_python(fields)
    return names


def _packed(value: Stored) -> Stored:
    shared = {name: record for name, record in value.names.items() if SEPARATOR not in name}
    sets = {
        CURRENT + name: _as_set([record]) if record else None
        for name, record in value.names.items()
        if name not in shared
    }
    sets |= {
        VERSIONS + name: _as_set(kept) if kept else None for name, kept in value.versions.items()
    }
    fields: dict[str, Any] = {"names": shared, "launches": {**value.launches, **sets}}
    return replace(value, versions={}, **fields)


def _unpacked(value: Stored) -> Stored:
    fields: dict[str, Any] = {"names": dict(value.names), "versions": {}, "launches": {}}
    for key, own in value.launches.items():
        if key.startswith(CURRENT):
            fields["names"][key.removeprefix(CURRENT)] = own and _records(own.names)[0]
        elif key.startswith(VERSIONS):
            fields["versions"][key.removeprefix(VERSIONS)] = own and _records(own.names)
        else:
            fields["launches"][key] = own
    return replace(value, **fields)


def _as_set(records: Iterable[AdapterRecord]) -> StartupSet:
    """Its names are no adapter's, so that release 0.1 never removes or replaces one."""
    return StartupSet({f"{SEPARATOR}{i}": record for i, record in enumerate(records)}, NEVER)


def _records(names: Mapping[str, AdapterRecord]) -> tuple[AdapterRecord, ...]:
    """Release 0.1 may have added other adapters to every set, which are left out."""
    return tuple(record for name, record in names.items() if name.startswith(SEPARATOR))


def _with_checksum(data: bytes) -> bytes:
    return b'{"crc32":"%08x",%s' % (zlib.crc32(data[1:]), data[1:])


def _verify_checksum(data: bytes) -> bytes:
    """A file with no checksum passes, because release 0.1 wrote none."""
    if (seal := SEAL.match(data)) and _with_checksum(b"{" + data[seal.end() :]) != data:
        raise ValueError("the checksum differs")
    return data
