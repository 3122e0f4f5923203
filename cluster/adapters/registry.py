"""Which version of an adapter each name means now, as one ingress sees and changes it."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from async_lru import alru_cache

from cluster.adapters.intake import Intake
from cluster.adapters.validation import AdapterFit, AdapterValidator, ValidationResult, check_name
from cluster.config import ServiceConfig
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

logger = logging.getLogger("polyrank")

REMEMBERED_ADAPTERS = 65_536
REMEMBERED_MIXTURES = 1024
PINNED_SHARE = 0.5  # of an arena's room for adapters: one replica may be left to hold them all

Result = TypeVar("Result")


class UnknownModelError(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no model or adapter named {name!r:.300}")


@dataclass(frozen=True)
class ResolvedModel:
    """What a name stands for. The base model has no adapter."""

    adapter: Adapter | None
    tokenizer: Tokenizer
    vocabulary_size: int
    tokens: TokenSource


class VisibleAdapters(NamedTuple):
    records: dict[str, AdapterRecord]
    pinned: frozenset[str]

    def record(self, name: str) -> AdapterRecord:
        if name not in self.records:
            raise UnknownModelError(name)
        return self.records[name]


class _AdapterFacts(NamedTuple):
    adapter: Adapter
    vocabulary_size: int
    text_digest: str
    text_files: list[str]


class AdapterRegistry:
    """A stored adapter is looked at when it is first asked for, so any number start quickly."""

    def __init__(self, config: ServiceConfig) -> None:
        rank_plan, storage = RankPlan(config.engine), open_storage(config.state_dir)
        check_shared(storage)
        tokenizer = Tokenizer(config.engine.model, config.chat_template)
        self._config, self._validator = (
            config,
            AdapterValidator(rank_plan, tokenizer, config.model_names),
        )
        self._storage, self._intake = storage, Intake(storage, self._validator, config.state_grace)
        self._base = ResolvedModel(
            None, tokenizer, rank_plan.spec.vocabulary.width, TokenSource(config.engine.model)
        )
        self._store, self._journal, self._registry_cache = (
            Store(storage),
            Journal(storage),
            RegistryCache(storage),
        )
        self._names = RegistrySnapshot(), VisibleAdapters({}, frozenset())
        self._facts = alru_cache(REMEMBERED_ADAPTERS)(self._read_facts)
        self._mixed_pages = alru_cache(REMEMBERED_MIXTURES)(self._fit_mixture)
        # Apart from each other and from asyncio's own, so that slow loads hold up no request.
        self._loaders, self._readers = ThreadPoolExecutor(4), ThreadPoolExecutor(16)

    async def names(self) -> VisibleAdapters:
        if (snapshot := await self._registry_cache.current()) is not self._names[0]:
            self._names = snapshot, self._visible(snapshot)
        return self._names[1]

    async def resolve(self, model: str | None) -> ResolvedModel:
        """The version that a request keeps to its end."""
        if model is None or (record := await self.find(model)) is None:
            return self._base
        return await self._entry(record)

    async def find(self, model: str) -> AdapterRecord | None:
        """The record that a name means now, or `None` for the base model."""
        base, records = self._config.model_name, (await self.names()).records
        name = model if model in records else model.removeprefix(f"{base}:")
        if name not in records and name != base:
            raise UnknownModelError(model)
        return records.get(name)

    async def mix(self, weighted: list[tuple[str, float]]) -> ResolvedModel:
        """A weighted sum of adapters, which has one digest in whatever order they are named."""
        chosen = [(await self._record(name), weight, name) for name, weight in weighted]
        chosen.sort(key=lambda own: (own[0].digest, own[1]))
        entries = [await self._entry(record) for record, _, _ in chosen]
        if [weight for _, weight in weighted] == [1]:
            return entries[0]
        pages = await self._mixed_pages(tuple((name, record.folder) for record, _, name in chosen))
        if not all(entry.tokenizer.acts_like(entries[0].tokenizer) for entry in entries):
            raise RefusedError(
                "these differ in chat template or generation settings, so cannot mix"
            )
        parts = tuple(
            (entry.adapter, weight)
            for entry, (_, weight, _) in zip(entries, chosen, strict=True)
            if entry.adapter
        )
        digest = hashlib.sha256(repr([(part.digest, w) for part, w in parts]).encode()).hexdigest()
        return replace(entries[0], adapter=Adapter(digest, "", pages, parts=parts))

    async def pinned_adapters(self, but_for: str = "") -> list[Adapter]:
        names = await self.names()
        records = [names.records[name] for name in sorted(names.pinned - {but_for})]
        found = await asyncio.gather(
            *(self._facts(record.digest, record.folder) for record in records),
            return_exceptions=True,  # its own requests say why one cannot be served
        )
        return [facts.adapter for facts in found if isinstance(facts, _AdapterFacts)]

    async def load(
        self,
        name: str,
        source: str,
        locate: Callable[[], Path],
        capacity: Capacity,
        *,
        replace: bool,
        pinned: bool | None = None,
    ) -> AdapterRecord:
        """Point a name at an adapter, for good. A refusal leaves everything as it was."""

        def check_free(names: VisibleAdapters) -> None:
            if name in names.records and not replace:
                raise RefusedError(
                    f"{name!r} is already loaded; to replace it, set load_inplace or replace"
                )

        def check_pins(result: ValidationResult) -> None:
            if pins:
                _check_pins(result.digest, result.fit.pages, other_pins, capacity)

        def take_in() -> AdapterRecord:
            folder, snapshot, present = locate(), self._names[0], self._store.folders()
            return self._intake.store(source, folder, capacity, snapshot, present, check_pins)

        def decide(snapshot: RegistrySnapshot) -> Change:
            check_free(now := self._visible(snapshot))
            ousted = {name: now.records[name].digest} if name in now.records else {}
            mended = snapshot.moves_to([record])
            return Change(names={name: record}, ousted=ousted, pins={name: pins}, mended=mended)

        check_name(name, self._config.model_name)
        check_free(names := await self.names())
        pins = name in names.pinned if pinned is None else pinned
        other_pins = await self.pinned_adapters(but_for=name) if pins else []
        record = await _in(self._loaders, take_in)
        await self._registry_cache.commit(decide)
        for notice in record.notices:
            logger.warning("%s: %s", name, notice)
        return record

    async def unload(self, name: str) -> None:
        def decide(snapshot: RegistrySnapshot) -> Change:
            ousted = {name: self._visible(snapshot).record(name).digest}
            return Change(names={name: None}, ousted=ousted, pins={name: False})

        def make_room() -> bool:
            """Delete what the change would leave for the sweeper, and a piece of the reserve."""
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
                if not await _in(self._loaders, make_room):
                    raise

    async def pin(self, name: str, pinned: bool, capacity: Capacity) -> None:
        record = (await self.names()).record(name)
        if pinned:
            pages = (await self._facts(record.digest, record.folder)).adapter.pages
            _check_pins(record.digest, pages, await self.pinned_adapters(but_for=name), capacity)
        await self._registry_cache.commit(lambda _: Change(pins={name: pinned}))

    async def _record(self, model: str) -> AdapterRecord:
        if (record := await self.find(model)) is None:
            raise UnknownModelError(model)
        return record

    async def _entry(self, record: AdapterRecord) -> ResolvedModel:
        adapter, vocabulary_size, digest, files = await self._facts(record.digest, record.folder)
        tokenizer = self._validator.known_tokenizer(digest) or await _in(
            self._readers, lambda: self._validator.tokenizer(digest, adapter.folder, files)
        )
        tokens = self._base.tokens
        if tokenizer.added:
            tokens = TokenSource(tokens.model, digest, adapter.folder, tuple(files))
        return ResolvedModel(adapter, tokenizer, vocabulary_size, tokens)

    async def _fit_mixture(self, folders: tuple[tuple[str, str], ...]) -> int:
        def fit() -> int:
            plans = [(name, self._fit_stored(folder)[0].plan) for name, folder in folders]
            return self._validator.mixed_pages(plans)

        return await _in(self._readers, fit)

    def _visible(self, snapshot: RegistrySnapshot) -> VisibleAdapters:
        records = snapshot.visible(self._config.startup_key)
        records.pop(self._config.model_name, None)  # another cluster may call its base otherwise
        return VisibleAdapters(records, snapshot.pinned.intersection(records))

    async def _read_facts(self, digest: str, folder: str) -> _AdapterFacts:
        def read() -> _AdapterFacts:
            (fit, manifest), location = self._fit_stored(folder), self._store.location(folder)
            adapter = Adapter(digest, location, fit.pages, fit.plan.invocation, fit.copies)
            return _AdapterFacts(
                adapter, fit.plan.vocabulary, manifest.text_digest, manifest.text_files
            )

        return await _in(self._readers, read)

    def _fit_stored(self, folder: str) -> tuple[AdapterFit, Manifest]:
        config, manifest = self._store.describe(folder)
        return self._validator.fit_stored(config, manifest, self._store.location(folder)), manifest


def _check_pins(digest: str, pages: int, others: list[Adapter], capacity: Capacity) -> None:
    pages += sum(adapter.pages for adapter in set(others) if adapter.digest != digest)
    if pages > (limit := int(capacity.adapter_pages * PINNED_SHARE)):
        raise RefusedError(
            f"pinned adapters would take {pages * capacity.page_bytes:,} bytes on each rank, and "
            f"the limit is {limit * capacity.page_bytes:,}; unpin one or raise --cache-memory"
        )


async def _in(threads: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(threads, work)
