"""What one tenant sees of the registry, and the changes that it can make. There is no I/O here."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from cluster.config import ServiceConfig
from cluster.state.snapshot import SEPARATOR, AdapterRecord, Change, RegistrySnapshot
from cluster.tenants import Tenant
from lora.checkpoint.refusal import RefusedError

SHORTEST_DIGEST = 12  # characters that name a version


class UnknownModelError(LookupError):
    """A name is neither the base model's nor that of an adapter which the caller can see."""

    def __init__(self, name: str) -> None:
        super().__init__(f"there is no model or adapter named {name!r:.300}")


class SharedAdapterError(PermissionError):
    """A tenant tried to change an adapter that all tenants share."""


class Entry(NamedTuple):
    """A name in the registry, with its current version."""

    tenant: str  # empty for a shared adapter
    name: str
    record: AdapterRecord
    pinned: bool

    @property
    def engine_digest(self) -> str:
        """Its `Adapter.digest`, by which the replicas know it."""
        return f"{self.record.digest}/{self.tenant}" if self.tenant else self.record.digest


def all_entries(
    snapshot: RegistrySnapshot, config: ServiceConfig, only_pinned: bool = False
) -> list[Entry]:
    """Every tenant's adapters, and the shared ones that this service serves."""
    entries, records = [], snapshot.visible(config.startup_key)
    for key in sorted(snapshot.pinned.intersection(records)) if only_pinned else records:
        tenant, _, name = key.rpartition(SEPARATOR)
        # Another cluster on this state dir may serve the base model under another name, and may
        # have given this service's model name to an adapter.
        if name not in config.served_names:
            entries.append(Entry(tenant, name, records[key], key in snapshot.pinned))
    return entries


class VisibleAdapters:
    """The shared adapters and one tenant's own, whose names hide shared ones.

    A method that takes a name raises `UnknownModelError` if it is not among these.
    """

    def __init__(self, snapshot: RegistrySnapshot, config: ServiceConfig, tenant: Tenant) -> None:
        self._snapshot, self._config, self._tenant = snapshot, config, tenant
        self._startup = (own := snapshot.launches.get(config.startup_key)) and own.names

    def entries(self) -> list[Entry]:
        """It takes time for each adapter, unlike the other methods."""
        every = all_entries(self._snapshot, self._config)
        own = {entry.name: entry for entry in every if entry.tenant == self._tenant.name}
        return [e for e in every if own.get(e.name, e) is e and e.tenant in ("", self._tenant.name)]

    def get(self, name: str) -> Entry | None:
        # A tab in a name would reach into a tenant's names.
        if SEPARATOR in name or name in self._config.served_names:
            return None
        for tenant in self._tenant.name, "":
            key = _key(tenant, name)
            if record := (self._startup or {}).get(key) or self._snapshot.names.get(key):
                return Entry(tenant, name, record, key in self._snapshot.pinned)
        return None

    def entry(self, name: str) -> Entry:
        if (entry := self.get(name)) is None:
            raise UnknownModelError(name)
        return entry

    def own(self, name: str) -> Entry | None:
        """The entry that a load of this name would replace."""
        entry = self.get(name)
        return entry if entry and entry.tenant == self._tenant.name else None

    def changeable(self, name: str) -> Entry:
        """Raises `SharedAdapterError` for a shared adapter, unless there is no tenant."""
        if (entry := self.entry(name)).tenant != self._tenant.name:
            raise SharedAdapterError(
                f"{name!r} is shared; only the server's --admin-key changes it"
            )
        return entry

    def find(self, model: str) -> Entry | None:
        """The version that a request's `model` names, or `None` for the base model.

        `model` is `NAME` or `NAME@DIGEST`, perhaps after `BASE:`.
        """
        name = self._config.without_base(model)
        if (entry := self.get(model) or self.get(name)) or name in self._config.served_names:
            return entry
        name, _, digest = name.rpartition("@")
        if (entry := self.get(name)) and (record := self.version(name, digest)):
            return entry._replace(record=record)
        raise UnknownModelError(model)

    def versions(self, name: str) -> tuple[AdapterRecord, ...]:
        """A name's kept versions, with its current one, newest first."""
        tenant, _, current, _ = self.entry(name)
        kept = self._snapshot.versions.get(_key(tenant, name), ())
        # A start-up adapter is not among the kept, and nor is one that release 0.1 loaded.
        return kept if any(own.digest == current.digest for own in kept) else (current, *kept)

    def version(self, name: str, digest: str) -> AdapterRecord | None:
        """The kept version whose digest begins with `digest`."""
        found = (own for own in self.versions(name) if own.digest.startswith(digest.lower()))
        return next(found, None) if len(digest) >= SHORTEST_DIGEST else None

    def load(
        self, name: str, record: AdapterRecord, pinned: bool, size: Callable[[AdapterRecord], int]
    ) -> Change:
        """Make `record` a name's current version.

        The oldest versions make way for `--keep-versions` and for the tenant's `max_adapter_bytes`.
        The one that was current goes last, since it may be old only because of a rollback. Raises
        `RefusedError` if the new version alone passes the limit of bytes.
        """
        replaced = self.own(name)
        older = [v for v in (self.versions(name) if replaced else ()) if v.digest != record.digest]
        by_worth = sorted(older, key=lambda v: not replaced or v.digest != replaced.record.digest)
        kept = by_worth[: self._config.keep_versions - 1]
        if (limit := self._tenant.max_adapter_bytes) is not None:
            others = self._own_records(excluding=name)
            while (total := _total_bytes([record, *kept, *others], size)) > limit:
                if not kept:
                    raise RefusedError(
                        f"the tenant's adapters and their kept versions would take {total:,} "
                        f"bytes, and its max_adapter_bytes is {limit:,}; remove one first"
                    )
                kept.pop()
        versions = record, *(version for version in older if version in kept)
        return self._change(name, record, versions, pinned)

    def roll_back(self, name: str, digest: str, pinned: bool) -> Change:
        """Make a kept version the current one."""
        self.changeable(name)
        if (record := self.version(name, digest)) is None:
            raise UnknownModelError(f"{name}@{digest}")
        return self._change(name, record, self.versions(name), pinned)

    def pin(self, name: str, pinned: bool) -> Change:
        return Change(pins={_key(self.changeable(name).tenant, name): pinned})

    def unload(self, name: str) -> Change:
        """Remove a name and all its versions."""
        self.changeable(name)
        return self._change(name, None, None, pinned=False)

    def _change(
        self,
        name: str,
        record: AdapterRecord | None,
        versions: tuple[AdapterRecord, ...] | None,
        pinned: bool,
    ) -> Change:
        key, replaced = _key(self._tenant.name, name), self.own(name)
        ousted = {key: replaced.record.digest} if replaced and not replaced.tenant else {}
        return Change({key: record}, ousted, {key: pinned}, versions={key: versions})

    def _own_records(self, excluding: str) -> list[AdapterRecord]:
        names = (e.name for e in self.entries() if e.tenant and e.name != excluding)
        return [record for name in names for record in self.versions(name)]


def _key(tenant: str, name: str) -> str:
    return f"{tenant}{SEPARATOR}{name}" if tenant else name


def _total_bytes(records: Iterable[AdapterRecord], size: Callable[[AdapterRecord], int]) -> int:
    """Equal files are stored once, and count once."""
    return sum(map(size, {record.digest: record for record in records}.values()))
