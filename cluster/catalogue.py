"""Which version of an adapter each name means now."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cluster.config import ServiceConfig
from cluster.inspection import Inspector, Verdict, check_name
from cluster.sources import locate_adapter
from cluster.store import Store
from cluster.tokenizer import Tokenizer
from lora.refusal import RefusedError
from worker.blueprint import Blueprint
from worker.messages import Adapter, Capacity


class UnknownModelError(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no model or adapter named {name!r:.300}")


@dataclass(frozen=True)
class Entry:
    """What a name stands for. The base model has no adapter."""

    adapter: Adapter | None
    tokenizer: Tokenizer
    vocabulary_size: int
    source: str
    created: int


class Catalogue:
    def __init__(self, config: ServiceConfig, store: Store) -> None:
        blueprint, tokenizer = (
            Blueprint(config.engine),
            Tokenizer(config.engine.model, config.chat_template),
        )
        self._base_name, self._working_dir, self._store = (
            config.model_name,
            config.working_dir,
            store,
        )
        self._inspect = Inspector(blueprint, tokenizer, reads_base=True)
        self._base = Entry(
            None, tokenizer, blueprint.spec.vocabulary.width, config.model_name, int(time.time())
        )
        self._loading: Counter[str] = Counter()
        self.entries = {config.model_name: self._base}

    async def load(
        self, name: str, source: str, capacity: Capacity | None = None, replace: bool = False
    ) -> None:
        """Point a name at an adapter. A refusal leaves everything as it was."""
        check_name(name, self._base_name)
        if not replace and (name in self.entries or self._loading[name]):
            raise RefusedError(f"{name!r} is already loaded; set load_inplace to replace it")
        self._loading[name] += 1
        try:
            verdict = await asyncio.to_thread(self._stage, source, capacity)
        finally:
            self._loading -= Counter([name])
        adapter, tokenizer = (
            self._store.commit(verdict.adapter),
            verdict.tokenizer or self._base.tokenizer,
        )
        if name in self.entries:
            self.unload(name)
        self.entries[name] = Entry(
            adapter, tokenizer, verdict.plan.vocabulary, source, int(time.time())
        )

    def unload(self, name: str) -> None:
        if (adapter := self.entries.get(name, self._base).adapter) is None:
            raise UnknownModelError(name)
        del self.entries[name]
        self._store.release(adapter)

    @contextmanager
    def resolve(self, model: str) -> Iterator[Entry]:
        """The version that a request keeps to its end."""
        entry = self.entries.get(model) or self.entries.get(
            model.removeprefix(f"{self._base_name}:")
        )
        if entry is None:
            raise UnknownModelError(model)
        if entry.adapter is None:
            yield entry
            return
        self._store.hold(entry.adapter)
        try:
            yield entry
        finally:
            self._store.release(entry.adapter)

    def _stage(self, source: str, capacity: Capacity | None) -> Verdict:
        with self._store.staged(locate_adapter(source, self._working_dir)) as copy:
            return self._inspect(copy, capacity)
