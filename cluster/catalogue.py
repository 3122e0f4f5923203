"""Which version of an adapter each name means now."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cluster.inspection import check_name, check_text_files, inspect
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
    adapter: Adapter
    source: Path
    created: int


class Catalogue:
    def __init__(
        self, model_name: str, blueprint: Blueprint, tokenizer: Tokenizer, store: Store
    ) -> None:
        self.model_name = model_name
        self.entries: dict[str, Entry] = {}
        self._blueprint, self._tokenizer, self._store = blueprint, tokenizer, store
        self._loading: Counter[str] = Counter()

    async def load(
        self, name: str, source: Path, capacity: Capacity | None = None, replace: bool = False
    ) -> Adapter:
        """Point a name at a folder's adapter. A refusal leaves everything as it was."""
        check_name(name, self.model_name)
        if not replace and (name in self.entries or self._loading[name]):
            raise RefusedError(f"{name!r} is already loaded; set load_inplace to replace it")
        self._loading[name] += 1
        try:
            staged = await asyncio.to_thread(self._stage, source, capacity)
        finally:
            self._loading -= Counter([name])
        adapter = self._store.commit(staged)
        if name in self.entries:
            self.unload(name)
        self.entries[name] = Entry(adapter, source, int(time.time()))
        return adapter

    def unload(self, name: str) -> None:
        if name not in self.entries:
            raise UnknownModelError(name)
        self._store.release(self.entries.pop(name).adapter)

    @contextmanager
    def resolve(self, model: str) -> Iterator[Adapter | None]:
        """The version that a request keeps to its end. `None` is the base model."""
        if model == self.model_name:
            yield None
            return
        entry = self.entries.get(model) or self.entries.get(
            model.removeprefix(f"{self.model_name}:")
        )
        if entry is None:
            raise UnknownModelError(model)
        self._store.hold(entry.adapter)
        try:
            yield entry.adapter
        finally:
            self._store.release(entry.adapter)

    def _stage(self, source: Path, capacity: Capacity | None) -> Adapter:
        def judge(copy: Path) -> Adapter:
            adapter = inspect(copy, self._blueprint, capacity)
            check_text_files(source, self._tokenizer)
            return adapter

        return self._store.stage(source, judge)
