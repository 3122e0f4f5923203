"""The adapter registry as an ingress uses it: resolving names, and loading and unloading adapters.

The registry maps each name to one version of an adapter. It is stored in the state dir
(`cluster/state`), so a change applies to every ingress. Loading only validates, stores and names an
adapter; replicas read its weights later, when they need them.
"""

import asyncio
import copy
import dataclasses
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

from async_lru import alru_cache

from cluster.adapters.contents import AdapterContents, contents_of
from cluster.adapters.importer import AdapterImporter
from cluster.adapters.names import Entry, UnknownModelError, VisibleAdapters, all_entries
from cluster.adapters.tasks import Abilities
from cluster.adapters.validation import AdapterFit, AdapterValidator, ValidationResult, check_name
from cluster.config import ServiceConfig
from cluster.logs import log_event, logger
from cluster.state.cache import RegistryCache
from cluster.state.header import check_shared
from cluster.state.journal import Journal
from cluster.state.reserve import release_reserve
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot
from cluster.state.storage import FullError, open_storage
from cluster.state.store import DamagedError, Manifest, Store
from cluster.tenants import NO_TENANT, Tenant
from cluster.text.grammar import TokenSource
from cluster.text.tokenizer import Tokenizer
from lora.checkpoint.folder import adapter_files
from lora.checkpoint.refusal import RefusedError
from worker.messages import Adapter, Capacity
from worker.rank_plan import RankPlan

CACHED_ADAPTERS = 65_536  # the size of the LRU cache of adapter metadata
CACHED_MIXTURES = 1024  # the size of the LRU cache of mixtures' page counts
# The fraction of one replica's adapter pages that all pinned adapters together may take. The limit
# is by one replica, because the others may fail or be scaled down.
PINNED_SHARE = 0.5

Result = TypeVar("Result")


@dataclass(frozen=True)
class ResolvedModel:
    """Everything needed to prepare a request for one model name."""

    adapter: Adapter | None  # `None` for the base model
    tokenizer: Tokenizer
    vocabulary_size: int  # may differ from the base model's, if the adapter resizes it
    tokens: TokenSource  # where other processes load the tokenizer from, for structured output
    abilities: Abilities
    name: str  # under which its use is counted: the adapter's, or else the base model's


class _AdapterMetadata(NamedTuple):
    """What is cached about a stored adapter. The text fields are its `Manifest`'s."""

    adapter: Adapter
    vocabulary_size: int
    text_digest: str
    text_files: list[str]
    abilities: Abilities
    contents: AdapterContents


class AdapterRegistry:
    """Resolves and changes adapter names. Use it from one event loop; file I/O runs on threads.

    It sees and changes only the shared adapters. `of` gives the registry as a tenant has it.

    A stored adapter's metadata is read on first use, so start-up stays fast with many adapters. Any
    method that needs the state dir may raise `StateError`.
    """

    def __init__(self, config: ServiceConfig) -> None:
        rank_plan, storage = RankPlan(config.engine), open_storage(config.state_dir)
        check_shared(storage)
        tokenizer = Tokenizer(config.engine.model, config.chat_template)
        self._config, self._tenant, self._author = config, NO_TENANT, "the server"
        self._validator = AdapterValidator(rank_plan, tokenizer, config.model_names)
        self._storage = storage
        self._importer = AdapterImporter(storage, self._validator, config.state_grace)
        self._base = ResolvedModel(
            None,
            tokenizer,
            rank_plan.spec.vocabulary.width,
            TokenSource(config.engine.model),
            Abilities.of_base(config, rank_plan.spec),
            config.model_name,
        )
        self._store = Store(storage)
        self._journal = Journal(storage)
        self._registry_cache = RegistryCache(storage)
        self._size = lru_cache(CACHED_ADAPTERS)(self._read_size)
        self._metadata = alru_cache(CACHED_ADAPTERS)(self._read_metadata)
        self._mixed_pages = alru_cache(CACHED_MIXTURES)(self._fit_mixture)
        # Loads and metadata reads each have a thread pool, separate from asyncio's default one, so
        # that slow loads do not delay requests.
        self._loaders, self._readers = ThreadPoolExecutor(4), ThreadPoolExecutor(16)

    def of(self, tenant: Tenant) -> "AdapterRegistry":
        """The same registry, which sees this tenant's adapters too, and changes only those."""
        view = copy.copy(self)
        view._tenant = tenant
        return view

    def by(self, author: str) -> "AdapterRegistry":
        """The same registry, whose changes are logged as `author`'s."""
        view = copy.copy(self)
        view._author = author
        return view

    async def names(self) -> VisibleAdapters:
        """The adapters served now. This includes every change that any ingress has acknowledged."""
        return self._visible(await self._registry_cache.current())

    async def entries_of_all_tenants(self) -> list[Entry]:
        return all_entries(await self._registry_cache.current(), self._config)

    async def size(self, record: AdapterRecord) -> int:
        """The bytes of a version's files."""
        return record.size or await _run_in(self._readers, lambda: self._size(record))

    async def contents(self, entry: Entry) -> AdapterContents | None:
        """What an adapter changes, or `None` if its stored files are damaged or refused."""
        with suppress(RefusedError, DamagedError):
            return (await self._metadata_of(entry)).contents
        return None

    async def resolve(self, model: str | None) -> ResolvedModel:
        """Resolve a request's `model`; `None` means the base model.

        The request keeps this version to its end, even if the name is replaced or unloaded. Raises
        `UnknownModelError`, or `RefusedError` if the stored adapter does not suit this service.
        """
        if model is None or (entry := (await self.names()).find(model)) is None:
            return self._base
        return await self._resolve_entry(entry)

    async def find(self, model: str) -> AdapterRecord | None:
        """The version that `model` names, or `None` for the base. Raises `UnknownModelError`."""
        entry = (await self.names()).find(model)
        return entry.record if entry else None

    async def mix(self, weighted: list[tuple[str, float]]) -> ResolvedModel:
        """Resolve a mixture: a weighted sum of adapters, given as pairs of name and weight.

        Its digest does not depend on the order of the pairs. Raises `UnknownModelError`, or
        `RefusedError` if the adapters cannot be mixed.
        """
        names = await self.names()
        chosen = [(names.find(name) or names.entry(name), weight) for name, weight in weighted]
        chosen.sort(key=lambda choice: (choice[0].engine_digest, choice[1]))
        base = self._config.model_name  # a request for a mixture names the base model
        models = [replace(await self._resolve_entry(entry), name=base) for entry, _ in chosen]
        if [weight for _, weight in weighted] == [1]:
            return models[0]
        pages = await self._mixed_pages(tuple((e.name, e.record.folder) for e, _ in chosen))
        if not all(model.tokenizer.is_equivalent(models[0].tokenizer) for model in models):
            raise RefusedError(
                "these differ in chat template or generation settings, so cannot mix"
            )
        weights = (weight for _, weight in chosen)
        parts = tuple((m.adapter, w) for m, w in zip(models, weights, strict=True) if m.adapter)
        digest = hashlib.sha256(repr([(part.digest, w) for part, w in parts]).encode()).hexdigest()
        refusal = "a change to the vision tower cannot be scaled or mixed"
        refusal *= any(part.adapts_tower for part, _ in parts)
        mixture = Adapter(digest, "", pages, parts=parts, image_refusal=refusal)
        return replace(models[0], adapter=mixture)

    async def pinned_adapters(self, excluding: Entry | None = None) -> list[Adapter]:
        """Every tenant's pinned adapters, except `excluding` and any that cannot be read."""
        snapshot = await self._registry_cache.current()
        entries = all_entries(snapshot, self._config, only_pinned=True)
        found = await asyncio.gather(
            *(self._metadata_of(entry) for entry in entries if entry != excluding),
            return_exceptions=True,  # requests for a broken adapter report its error instead
        )
        return [metadata.adapter for metadata in found if isinstance(metadata, _AdapterMetadata)]

    async def load(
        self,
        name: str,
        source: str,
        locate: Callable[[Path], Path],
        capacity: Capacity,
        *,
        replace: bool,
        pinned: bool | None = None,
    ) -> AdapterRecord:
        """Validate and store an adapter, and register it under `name`, which survives restarts.

        `source` is the path or hub id to show to users. `locate` returns the adapter's local
        folder. It runs on a thread, and may download into the temporary folder that it is given.
        `replace` allows an existing name. `pinned=None` keeps the name's current pin.

        Returns once every ingress sees the change. Raises `RefusedError`, or whatever `locate`
        raises, and then leaves the registry unchanged.
        """

        def check_name_is_free(names: VisibleAdapters) -> None:
            if names.own(name) and not replace:
                raise RefusedError(
                    f"{name!r} is already loaded; to replace it, set load_inplace or replace, or "
                    "start the server with --load-replaces"
                )

        def store_files() -> AdapterRecord:
            def check_limits(result: ValidationResult) -> None:
                size = sum(file.stat().st_size for file in adapter_files(folder))
                new = AdapterRecord(result.digest, "", "", 0, size=size)
                names.load(name, new, pins, self._size)
                if pins:
                    digest = Entry(self._tenant.name, name, new, pins).engine_digest
                    _check_pins(digest, result.fit.pages, other_pins, capacity)

            with TemporaryDirectory(prefix="polyrank-") as scratch:
                folder, present = locate(Path(scratch)), self._store.folders()
                return self._importer.store(source, folder, capacity, known, present, check_limits)

        def decide(snapshot: RegistrySnapshot) -> Change:
            check_name_is_free(now := self._visible(snapshot))
            change = now.load(name, record, pins, self._size)
            return dataclasses.replace(change, mended=snapshot.folder_replacements([record]))

        for base in self._config.served_names:
            check_name(name, base)
        check_name_is_free(names := self._visible(known := await self._registry_cache.current()))
        replaced = names.own(name)
        pins = bool(replaced and replaced.pinned) if pinned is None else pinned
        other_pins = await self.pinned_adapters(excluding=replaced) if pins else []
        record = await _run_in(self._loaders, store_files)
        await self._commit(decide, "replace" if replaced else "load", name, record.digest)
        for notice in record.notices:
            logger.warning("%s: %s", name, notice)
        return record

    async def unload(self, name: str) -> None:
        """Remove a name, even on a full disk. Raises `UnknownModelError` or `SharedAdapterError`.

        The sweeper normally deletes the files later, so open requests can finish.
        """

        def decide(snapshot: RegistrySnapshot) -> Change:
            return self._visible(snapshot).unload(name)

        def make_room() -> bool:
            """Free disk space to record the change, and return whether any was freed.

            This deletes the files that only this name refers to, and one piece of the reserve.
            """
            before = self._journal.read()
            kept = {record.folder for record in before.after(decide(before)).records()}
            freed = {record.folder for record in before.records()} - kept
            freed &= self._store.folders()
            self._store.remove(freed)
            return release_reserve(self._storage) or bool(freed)

        digest = (await self.names()).changeable(name).record.digest
        while True:
            try:
                return await self._commit(decide, "unload", name, digest)
            except FullError:
                if not await _run_in(self._loaders, make_room):
                    raise

    async def update(
        self, name: str, capacity: Capacity, pinned: bool | None = None, digest: str | None = None
    ) -> None:
        """Pin or unpin a name, make its kept version `digest` the current one, or both at once.

        A pinned adapter stays loaded on a replica even with no traffic. Raises `UnknownModelError`,
        `SharedAdapterError`, or `RefusedError` if the pinned adapters would be too large.
        """

        def decide(snapshot: RegistrySnapshot) -> Change:
            now = self._visible(snapshot)  # the name may have changed meanwhile
            return now.pin(name, pins) if digest is None else now.roll_back(name, digest, pins)

        entry = (names := await self.names()).changeable(name)
        pins = entry.pinned if pinned is None else pinned
        if (record := entry.record if digest is None else names.version(name, digest)) is None:
            raise UnknownModelError(f"{name}@{digest}")
        if pins or digest:  # a version that cannot be served must not become the current one
            # The metadata is read anew, since the files may have been lost after it was cached.
            engine_digest = entry._replace(record=record).engine_digest
            adapter = (await self._read_metadata(engine_digest, record.folder)).adapter
        if pins:
            _check_pins(adapter.digest, adapter.pages, await self.pinned_adapters(entry), capacity)
        actions = ["rollback"] * bool(digest) + ["pin" if pins else "unpin"] * (pinned is not None)
        await self._commit(decide, " and ".join(actions), name, record.digest)

    async def _commit(
        self, decide: Callable[[RegistrySnapshot], Change], action: str, name: str, digest: str
    ) -> None:
        """Make a change and log it. A caller that leaves meanwhile stops neither."""
        whose = {"tenant": self._tenant.name or None, "by": self._author}
        log = partial(log_event, change=action, adapter=name, digest=digest, **whose)
        await self._registry_cache.commit(decide, log)

    async def _metadata_of(self, entry: Entry) -> _AdapterMetadata:
        return await self._metadata(entry.engine_digest, entry.record.folder)

    async def _resolve_entry(self, entry: Entry) -> ResolvedModel:
        adapter, vocabulary_size, digest, files, abilities, _ = await self._metadata_of(entry)
        tokenizer = self._validator.known_tokenizer(digest) or await _run_in(
            self._readers, lambda: self._validator.tokenizer(digest, adapter.folder, files)
        )
        tokens = self._base.tokens
        if tokenizer.added:
            tokens = TokenSource(tokens.model, digest, adapter.folder, tuple(files))
        return ResolvedModel(adapter, tokenizer, vocabulary_size, tokens, abilities, entry.name)

    async def _fit_mixture(self, folders: tuple[tuple[str, str], ...]) -> int:
        """The pages that a mixture takes. `folders` has each part's name and stored folder."""

        def fit() -> int:
            plans = [(name, self._fit_stored(folder)[0].plan) for name, folder in folders]
            return self._validator.mixed_pages(plans)

        return await _run_in(self._readers, fit)

    def _visible(self, snapshot: RegistrySnapshot) -> VisibleAdapters:
        return VisibleAdapters(snapshot, self._config, self._tenant)

    def _read_size(self, record: AdapterRecord) -> int:
        return record.size or self._store.size(record.folder)

    async def _read_metadata(self, digest: str, folder: str) -> _AdapterMetadata:
        def read() -> _AdapterMetadata:
            (fit, manifest), location = self._fit_stored(folder), self._store.location(folder)
            adapter = Adapter(digest, location, fit.pages, fit.plan.invocation, fit.copies)
            if tower := fit.plan.tower:
                adapter = replace(adapter, adapts_tower=True, image_refusal=tower.refusal)
            abilities = self._base.abilities.of_adapter(fit.plan, location, manifest.pooler_files)
            text, contents = (manifest.text_digest, manifest.text_files), contents_of(fit.plan)
            return _AdapterMetadata(adapter, fit.plan.vocabulary, *text, abilities, contents)

        return await _run_in(self._readers, read)

    def _fit_stored(self, folder: str) -> tuple[AdapterFit, Manifest]:
        config, manifest = self._store.describe(folder)
        return self._validator.fit_stored(config, manifest, self._store.location(folder)), manifest


def _check_pins(digest: str, pages: int, others: list[Adapter], capacity: Capacity) -> None:
    """Raise `RefusedError` if pinning this adapter with `others` would exceed `PINNED_SHARE`."""
    total = pages + sum(adapter.pages for adapter in set(others) if adapter.digest != digest)
    if total > (limit := int(capacity.adapter_pages * PINNED_SHARE)):
        raise RefusedError(  # the total is not shown, since it includes other tenants' adapters
            f"pinned adapters would pass their limit of {limit * capacity.page_bytes:,} bytes on "
            f"each rank, and this takes {pages * capacity.page_bytes:,}; unpin one or raise "
            "--cache-memory"
        )


async def _run_in(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(threads, work)
