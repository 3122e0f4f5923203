"""Gives sequences their pages of KV and recurrent state, like vLLM's `KVCacheManager`."""

from collections.abc import Iterable

from worker.messages import Capacity
from worker.scheduler import prefix_cache
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.page_table import PageTable
from worker.scheduler.prefix_cache import PrefixHit
from worker.scheduler.sequence import Sequence
from worker.scheduler.step import SchedulerOutput

# A sliding window holds pages for a whole chunk, so chunks are no longer than this with one. That
# is enough rows to keep a GPU busy.
MAX_WINDOW_CHUNK = 2048


class KVManager:
    """It never preempts. A `step` argument gets the page edits and copies for the ranks."""

    def __init__(self, capacity: Capacity, cache: CacheManager, token_budget: int) -> None:
        self._capacity, self._cache, self._pages = capacity, cache, cache.pages
        self._windows = [index for index, group in enumerate(capacity.kv_groups) if group.window]
        self.max_chunk = min(token_budget, MAX_WINDOW_CHUNK) if self._windows else token_budget

    def hit_if_fits(self, sequence: Sequence, is_alone: bool) -> PrefixHit | None:
        """The prefix hit to start a sequence from, or `None` if the sequence does not fit.

        There must be pages for the sequence's adapter, its recurrent state and all its current
        tokens, or for a sliding window, as many as that and a chunk span. A sequence that would run
        alone can do without the chunk's pages, so that every queued request fits in the end.
        """
        capacity, chunk = self._capacity, 0 if is_alone else self.max_chunk
        if 0 < capacity.long_rope_after < sequence.length:
            sequence.use_long_rope(capacity.long_rope_after)
        hit = prefix_cache.find_prefix(self._pages, sequence, capacity)
        spare = self._cache.spare_pages(sequence.request.adapter)
        # The sequence may still fit if it gives up the hit, and so needs no pages for the snapshot.
        for own in [hit, prefix_cache.miss(capacity)] if hit.snapshot else [hit]:
            new_pages = sum(table.missing_to_start(sequence.length, chunk) for table in own.tables)
            # Cached pages with no users were counted as spare, but this sequence would retain them.
            idle_hits = sum(self._pages.users[page] == 0 for page in own.pages)
            if capacity.state_pages + new_pages + idle_hits <= spare:
                return own
        return None

    def start(self, sequence: Sequence, hit: PrefixHit, step: SchedulerOutput) -> None:
        """Give a sequence the pages that `hit_if_fits` counted. It must hold its adapter by now."""
        self._pages.retain(hit.pages)  # before any allocation can evict them
        sequence.tables, sequence.computed, sequence.publish_at = hit.tables, hit.tokens, 0
        sequence.state = self._cache.allocate(self._capacity.state_pages)
        sequence.snapshot_positions = hit.snapshot_positions
        missing = [table.missing_to_start(sequence.length, self.max_chunk) for table in hit.tables]
        if sum(missing) > self._cache.spare_pages():
            missing = [table.missing_to_start(sequence.length, 0) for table in hit.tables]
        for table, count in zip(hit.tables, missing, strict=True):
            cached, table.pages = table.pages, []
            _attach(sequence, table, cached + self._cache.allocate(count), step)
        if hit.snapshot:
            step.copies.append((hit.snapshot, sequence.state))
            self._pages.release(hit.snapshot)

    def cover(self, sequence: Sequence, tokens: int, step: SchedulerOutput) -> bool:
        """Give a sequence pages for the positions before `tokens`, if there are enough to spare."""
        if sum(table.missing(tokens) for table in sequence.tables) > self._cache.spare_pages():
            return False
        for table in sequence.tables:
            _attach(sequence, table, self._cache.allocate(table.missing(tokens)), step)
        return True

    def reserve_draft(self, sequence: Sequence, depth: int, step: SchedulerOutput) -> int:
        """Get pages for up to `depth` draft tokens, and return how many may run.

        Recurrent state cannot be rolled back, so it is copied first.
        """
        if len(sequence.state) > self._pages.available:
            return 0
        saved = self._pages.allocate(len(sequence.state))
        if sequence.computed + depth > sequence.covered:
            self.cover(sequence, sequence.computed + depth, step)
        if saved and sequence.covered > sequence.computed:
            sequence.saved_state = saved
            step.copies.append((sequence.state, saved))
        else:
            self._pages.release(saved)
        return min(depth, sequence.covered - sequence.computed)

    def settle_draft(self, sequence: Sequence, start: int, is_whole: bool) -> None:
        """Call this when a chunk from `start` has had all of its draft accepted, or not.

        Rejected KV is simply overwritten later. With recurrent state, the accepted tokens are
        computed again from the copy, in the sequence's next chunk.
        """
        if sequence.computed >= sequence.publish_at:
            prefix_cache.publish(self._pages, sequence)
        if is_whole:
            self._drop_saved_state(sequence)
        elif sequence.saved_state:
            sequence.computed = start

    def begin_step(self, running: Iterable[Sequence], step: SchedulerOutput) -> None:
        """Restore the state from before rejected drafts, and free the pages that windows have left.

        All of a step's KV is written before any is read, so a page cannot be reused in the step
        that last reads it.
        """
        for sequence in running if self._windows or self._capacity.state_pages else ():
            if sequence.saved_state:
                step.copies.append((sequence.saved_state, sequence.state))
                self._drop_saved_state(sequence)
            for index in self._windows:
                if left := sequence.tables[index].slide(sequence.computed):
                    self._pages.release(left[::-1])  # so that the oldest are evicted first

    def _drop_saved_state(self, sequence: Sequence) -> None:
        self._pages.release(sequence.saved_state)
        sequence.saved_state = []


def _attach(sequence: Sequence, table: PageTable, pages: list[int], step: SchedulerOutput) -> None:
    assert sequence.req_index is not None
    for index, page in enumerate(pages, table.first + len(table.pages)):
        step.page_edits.append((table.index, sequence.req_index, index, page))
    table.pages += pages
    sequence.covered = min(own.end for own in sequence.tables)
