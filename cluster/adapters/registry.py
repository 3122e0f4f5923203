"""The adapter registry as an ingress uses it: resolving names, and loading and unloading adapters.

The registry maps each name to one version of an adapter. It is stored in the state dir
(`cluster/state`), so a change applies to every ingress. Loading only validates, stores and names an
adapter; replicas read its weights later, when they need them.
"""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

from async_lru import alru_cache

from cluster.adapters.importer import AdapterImporter
from cluster.adapters.tasks import Abilities
from cluster.adapters.validation import AdapterFit, AdapterValidator, ValidationResult, check_name
from cluster.config import ServiceConfig
from cluster.logs import logger
from cluster.state.cache import RegistryCache
from cluster.state.header import check_shared
from cluster.state.journal import Journal
from cluster.state.reserve import release_reserve
from cluster.state.snapshot import AdapterRecord, Change, RegistrySnapshot
from cluster.state.storage import FullError, open_storage
from cluster.state.store import Manifest, Store
from cluster.text.grammar import TokenSource
from cluster.text.tokenizer import Tokenizer
from lora.checkpoint.refusal import RefusedError
from worker.messages import Adapter, Capacity
from worker.rank_plan import RankPlan

CACHED_ADAPTERS = 65_536  # the size of the LRU cache of adapter metadata
CACHED_MIXTURES = 1024  # the size of the LRU cache of mixtures' page counts
# The fraction of one replica's adapter pages that all pinned adapters together may take. The limit
# is by one replica, because the others may fail or be scaled down.
PINNED_SHARE = 0.5

Result = TypeVar("Result")


class UnknownModelError(LookupError):
    """A name is neither the base model's nor a registered adapter's."""

    def __init__(self, name: str) -> None:
        super().__init__(f"there is no model or adapter named {name!r:.300}")


@dataclass(frozen=True)
class ResolvedModel:
    """Everything needed to prepare a request for one model name."""

    adapter: Adapter | None  # `None` for the base model
    tokenizer: Tokenizer
    vocabulary_size: int  # may differ from the base model's, if the adapter resizes it
    tokens: TokenSource  # where other processes load the tokenizer from, for structured output
    abilities: Abilities


class VisibleAdapters(NamedTuple):
    """The adapters that this service serves: its start-up adapters and those loaded at run time."""

    records: dict[str, AdapterRecord]  # by name
    pinned: frozenset[str]  # names

    def record(self, name: str) -> AdapterRecord:
        """The record of an adapter's name. Raises `UnknownModelError`."""
        if name not in self.records:
            raise UnknownModelError(name)
        return self.records[name]


class _AdapterMetadata(NamedTuple):
    """What is cached about a stored adapter. The text fields are its `Manifest`'s."""

    adapter: Adapter
    vocabulary_size: int
    text_digest: str
    text_files: list[str]
    abilities: Abilities


class AdapterRegistry:
    """Resolves and changes adapter names. Use it from one event loop; file I/O runs on threads.

    A stored adapter's metadata is read on first use, so start-up stays fast with many adapters. Any
    method that needs the state dir may raise `StateError`.
    """

    def __init__(self, config: ServiceConfig) -> None:
        rank_plan, storage = RankPlan(config.engine), open_storage(config.state_dir)
        check_shared(storage)
        tokenizer = Tokenizer(config.engine.model, config.chat_template)
        self._config = config
        self._validator = AdapterValidator(rank_plan, tokenizer, config.model_names)
        self._storage = storage
        self._importer = AdapterImporter(storage, self._validator, config.state_grace)
        self._base = ResolvedModel(
            None,
            tokenizer,
            rank_plan.spec.vocabulary.width,
            TokenSource(config.engine.model),
            Abilities.of_base(config, rank_plan.spec),
        )
        self._store = Store(storage)
        self._journal = Journal(storage)
        self._registry_cache = RegistryCache(storage)
        # The last snapshot seen, and the adapters visible in it.
        self._names = RegistrySnapshot(), VisibleAdapters({}, frozenset())
        self._metadata = alru_cache(CACHED_ADAPTERS)(self._read_metadata)
        self._mixed_pages = alru_cache(CACHED_MIXTURES)(self._fit_mixture)
        # Loads and metadata reads each have a thread pool, separate from asyncio's default one, so
        # that slow loads do not delay requests.
        self._loaders, self._readers = ThreadPoolExecutor(4), ThreadPoolExecutor(16)

    async def names(self) -> VisibleAdapters:
        """The adapters served now. This includes every change that any ingress has acknowledged."""
        if (snapshot := await self._registry_cache.current()) is not self._names[0]:
            self._names = snapshot, self._visible(snapshot)
        return self._names[1]

    async def resolve(self, model: str | None) -> ResolvedModel:
        """Resolve a request's `model`; `None` means the base model.

        The request keeps this version to its end, even if the name is replaced or unloaded. Raises
        `UnknownModelError`, or `RefusedError` if the stored adapter does not suit this service.
        """
        if model is None or (record := await self.find(model)) is None:
            return self._base
        return await self._resolve_record(record)

    async def find(self, model: str) -> AdapterRecord | None:
        """The record for `name` or `base:name`, or `None` for the base model.

        Raises `UnknownModelError`.
        """
        records = (await self.names()).records
        name = model if model in records else self._config.without_base(model)
        if name not in records and name not in self._config.served_names:
            raise UnknownModelError(model)
        return records.get(name)

    async def mix(self, weighted: list[tuple[str, float]]) -> ResolvedModel:
        """Resolve a mixture: a weighted sum of adapters, given as pairs of name and weight.

        Its digest does not depend on the order of the pairs. Raises `UnknownModelError`, or
        `RefusedError` if the adapters cannot be mixed.
        """
        chosen = [(await self._record(name), weight, name) for name, weight in weighted]
        chosen.sort(key=lambda choice: (choice[0].digest, choice[1]))
        models = [await self._resolve_record(record) for record, _, _ in chosen]
        if [weight for _, weight in weighted] == [1]:
            return models[0]
        pages = await self._mixed_pages(tuple((name, record.folder) for record, _, name in chosen))
        if not all(model.tokenizer.is_equivalent(models[0].tokenizer) for model in models):
            raise RefusedError(
                "these differ in chat template or generation settings, so cannot mix"
            )
        weights = (weight for _, weight, _ in chosen)
        parts = tuple((m.adapter, w) for m, w in zip(models, weights, strict=True) if m.adapter)
        digest = hashlib.sha256(repr([(part.digest, w) for part, w in parts]).encode()).hexdigest()
        refusal = "a change to the vision tower cannot be scaled or mixed"
        refusal *= any(part.adapts_tower for part, _ in parts)
        mixture = Adapter(digest, "", pages, parts=parts, image_refusal=refusal)
        return replace(models[0], adapter=mixture)

    async def pinned_adapters(self, excluding: str = "") -> list[Adapter]:
        """The pinned adapters, except the one named `excluding` and any that cannot be read."""
        names = await self.names()
        records = [names.records[name] for name in sorted(names.pinned - {excluding})]
        found = await asyncio.gather(
            *(self._metadata(record.digest, record.folder) for record in records),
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
            if name in names.records and not replace:
                raise RefusedError(
                    f"{name!r} is already loaded; to replace it, set load_inplace or replace, or "
                    "start the server with --load-replaces"
                )

        def check_pins(result: ValidationResult) -> None:
            if pins:
                _check_pins(result.digest, result.fit.pages, other_pins, capacity)

        def store_files() -> AdapterRecord:
            with TemporaryDirectory(prefix="polyrank-") as scratch:
                folder, snapshot, present = (
                    locate(Path(scratch)),
                    self._names[0],
                    self._store.folders(),
                )
                return self._importer.store(source, folder, capacity, snapshot, present, check_pins)

        def decide(snapshot: RegistrySnapshot) -> Change:
            check_name_is_free(now := self._visible(snapshot))
            ousted = {name: now.records[name].digest} if name in now.records else {}
            mended = snapshot.folder_replacements([record])
            return Change(names={name: record}, ousted=ousted, pins={name: pins}, mended=mended)

        for base in self._config.served_names:
            check_name(name, base)
        check_name_is_free(names := await self.names())
        pins = name in names.pinned if pinned is None else pinned
        other_pins = await self.pinned_adapters(excluding=name) if pins else []
        record = await _run_in(self._loaders, store_files)
        await self._registry_cache.commit(decide)
        for notice in record.notices:
            logger.warning("%s: %s", name, notice)
        return record

    async def unload(self, name: str) -> None:
        """Remove a name, even on a full disk. Raises `UnknownModelError`.

        The sweeper normally deletes the files later, so open requests can finish.
        """

        def decide(snapshot: RegistrySnapshot) -> Change:
            ousted = {name: self._visible(snapshot).record(name).digest}
            return Change(names={name: None}, ousted=ousted, pins={name: False})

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

        while True:
            try:
                return await self._registry_cache.commit(decide)
            except FullError:
                if not await _run_in(self._loaders, make_room):
                    raise

    async def pin(self, name: str, pinned: bool, capacity: Capacity) -> None:
        """Pin or unpin a name. A pinned adapter stays loaded on a replica even with no traffic.

        Raises `UnknownModelError`, or `RefusedError` if the pinned adapters would be too large.
        """

        def decide(snapshot: RegistrySnapshot) -> Change:
            self._visible(snapshot).record(name)  # it may have been unloaded meanwhile
            return Change(pins={name: pinned})

        record = (await self.names()).record(name)
        if pinned:
            pages = (await self._metadata(record.digest, record.folder)).adapter.pages
            _check_pins(record.digest, pages, await self.pinned_adapters(excluding=name), capacity)
        await self._registry_cache.commit(decide)

    async def _record(self, model: str) -> AdapterRecord:
        if (record := await self.find(model)) is None:
            raise UnknownModelError(model)
        return record

    async def _resolve_record(self, record: AdapterRecord) -> ResolvedModel:
        adapter, vocabulary_size, digest, files, abilities = await self._metadata(
            record.digest, record.folder
        )
        tokenizer = self._validator.known_tokenizer(digest) or await _run_in(
            self._readers, lambda: self._validator.tokenizer(digest, adapter.folder, files)
        )
        tokens = self._base.tokens
        if tokenizer.added:
            tokens = TokenSource(tokens.model, digest, adapter.folder, tuple(files))
        return ResolvedModel(adapter, tokenizer, vocabulary_size, tokens, abilities)

    async def _fit_mixture(self, folders: tuple[tuple[str, str], ...]) -> int:
        """The pages that a mixture takes. `folders` has each part's name and stored folder."""

        def fit() -> int:
            plans = [(name, self._fit_stored(folder)[0].plan) for name, folder in folders]
            return self._validator.mixed_pages(plans)

        return await _run_in(self._readers, fit)

    def _visible(self, snapshot: RegistrySnapshot) -> VisibleAdapters:
        records = snapshot.visible(self._config.startup_key)
        # Another cluster on this state dir may serve the base model under another name, and may
        # have given this service's model name to an adapter.
        for name in self._config.served_names:
            records.pop(name, None)
        return VisibleAdapters(records, snapshot.pinned.intersection(records))

    async def _read_metadata(self, digest: str, folder: str) -> _AdapterMetadata:
        def read() -> _AdapterMetadata:
            (fit, manifest), location = self._fit_stored(folder), self._store.location(folder)
            adapter = Adapter(digest, location, fit.pages, fit.plan.invocation, fit.copies)
            if tower := fit.plan.tower:
                adapter = replace(adapter, adapts_tower=True, image_refusal=tower.refusal)
            abilities = self._base.abilities.of_adapter(fit.plan, location, manifest.pooler_files)
            return _AdapterMetadata(
                adapter, fit.plan.vocabulary, manifest.text_digest, manifest.text_files, abilities
            )

        return await _run_in(self._readers, read)

    def _fit_stored(self, folder: str) -> tuple[AdapterFit, Manifest]:
        config, manifest = self._store.describe(folder)
        return self._validator.fit_stored(config, manifest, self._store.location(folder)), manifest


def _check_pins(digest: str, pages: int, others: list[Adapter], capacity: Capacity) -> None:
    """Raise `RefusedError` if pinning this adapter with `others` would exceed `PINNED_SHARE`."""
    pages += sum(adapter.pages for adapter in set(others) if adapter.digest != digest)
    if pages > (limit := int(capacity.adapter_pages * PINNED_SHARE)):
        raise RefusedError(
            f"pinned adapters would take {pages * capacity.page_bytes:,} bytes on each rank, and "
            f"the limit is {limit * capacity.page_bytes:,}; unpin one or raise --cache-memory"
        )


async def _run_in(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(threads, work)
