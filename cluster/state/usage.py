"""The usage ledger: requests and tokens by tenant, model and hour, kept in the state dir.

Each ingress keeps its own totals for an hour, and every `FLUSH_S` it writes them to a new file and
deletes the one before. So writers share no file, and a write that is repeated counts nothing twice.
"""

import asyncio
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from operator import add
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from cluster.logs import logger
from cluster.state.storage import StateError, Storage

FOLDER = "usage"
FILE = re.compile(r"(?P<hour>\d+)-(?P<writer>\w+)-(?P<serial>\d+)\.json")
FLUSH_S = 2  # a kill loses at most this many seconds of usage, and the time of one write
HOUR_S = 3600
CACHED_SUMS = 8  # of past hours, which seldom change


class Totals(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(add, self, other))


Table = dict[tuple[str, str], Totals]  # by tenant and model


class UsageFile(BaseModel):
    """The stored format. A row holds a tenant, a model and the fields of `Totals`."""

    version: Literal[1]
    rows: list[tuple[str, str, Totals]]


class UsageLedger:
    """One ingress's access to the ledger. Use it from one event loop; file I/O runs on threads."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._writer, self._serial = storage, secrets.token_hex(8), 0
        self._hours = defaultdict[int, Table](dict)  # this writer's latest, by Unix time of start
        self._unsaved: set[int] = set()  # hours
        self._files: dict[int, list[str]] = {}  # by hour, those that this writer may have made
        self._flushing, self._is_failing = asyncio.Lock(), False
        self._flusher: asyncio.Task[None] | None = None
        # A long query must not delay the writes.
        self._read_threads, self._write_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._sum_of = lru_cache(CACHED_SUMS)(self._read_sum)

    def add(self, tenant: str, model: str, more: Totals) -> None:
        # If the clock is set back, an hour whose totals have left memory must not start again.
        hour = max(int(time.time()) // HOUR_S * HOUR_S, min(self._hours, default=0))
        table = self._hours[hour]
        table[tenant, model] = table.get((tenant, model), Totals()).plus(more)
        self._unsaved.add(hour)
        if self._flusher is None or self._flusher.done():
            self._flusher = asyncio.create_task(self._flush_while_unsaved())

    async def flush(self) -> None:
        """Write what is unsaved. If the state dir fails, it stays in memory for the next try."""
        run = asyncio.get_running_loop().run_in_executor
        async with self._flushing:
            for hour in sorted(self._unsaved):
                self._unsaved.remove(hour)
                try:
                    await run(self._write_thread, self._write, hour, dict(self._hours[hour]))
                    self._is_failing = False
                except StateError as error:
                    if not self._is_failing:
                        logger.warning("Usage is kept in memory for now, because %s", error)
                    self._is_failing = True
                    self._unsaved.add(hour)
            while len(self._hours) > 1 and (oldest := min(self._hours)) not in self._unsaved:
                del self._hours[oldest], self._files[oldest]

    async def totals(self, since: float = 0, until: float = math.inf) -> Table:
        """The sum of every hour that overlaps these Unix times. Raises `StateError`.

        Other ingresses' counts may be `FLUSH_S` old.
        """
        own = {hour: dict(table) for hour, table in self._hours.items()}
        run = asyncio.get_running_loop().run_in_executor
        return await run(self._read_threads, self._totals, own, since, until)

    async def _flush_while_unsaved(self) -> None:
        while self._unsaved:
            await asyncio.sleep(FLUSH_S)
            await self.flush()

    def _write(self, hour: int, table: Table) -> None:
        self._serial += 1
        files = self._files.setdefault(hour, [])
        files.append(f"{FOLDER}/{hour}-{self._writer}-{self._serial}.json")
        content = UsageFile(version=1, rows=[(*key, totals) for key, totals in table.items()])
        self._storage.create(files[-1], content.model_dump_json().encode())
        self._storage.remove(files[:-1])
        del files[:-1]

    def _totals(self, own: dict[int, Table], since: float, until: float) -> Table:
        def is_wanted(hour: int) -> bool:
            return since - HOUR_S < hour < until

        while True:
            newest: dict[tuple[int, str], str] = {}
            matches = filter(None, map(FILE.fullmatch, self._storage.children(FOLDER)))
            for match in sorted(matches, key=lambda match: int(match["serial"])):
                hour, writer = int(match["hour"]), match["writer"]
                if is_wanted(hour) and not (writer == self._writer and hour in own):
                    newest[hour, writer] = match[0]
            past = frozenset(n for (h, _), n in newest.items() if h < time.time() - HOUR_S)
            with suppress(FileNotFoundError):  # its writer has just replaced a file
                recent = self._read_sum(frozenset(newest.values()) - past)
                return _sum([recent, self._sum_of(past), *(own[h] for h in own if is_wanted(h))])

    def _read_sum(self, names: frozenset[str]) -> Table:
        return _sum(map(self._read, sorted(names)))

    def _read(self, name: str) -> Table:
        try:
            rows = UsageFile.model_validate_json(self._storage.read(f"{FOLDER}/{name}")).rows
        except ValidationError:
            logger.warning(
                "%s/%s/%s is damaged, and is left out", self._storage.location, FOLDER, name
            )
            return {}
        return {(tenant, model): totals for tenant, model, totals in rows}


def _sum(tables: Iterable[Table]) -> Table:
    result = Table()
    for table in tables:
        for key, totals in table.items():
            result[key] = result.get(key, Totals()).plus(totals)
    return result
