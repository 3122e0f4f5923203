"""Prefix caching: finds the cached pages from which a sequence can resume.

A hit ends at a page boundary of every KV group. Full attention needs all pages before it, and a
sliding window only those that it spans. A recurrent layer can resume only from a snapshot: a copy
of its state at exactly that position. Snapshots are large, so they are taken only at positions
where a later request is likely to resume.
"""

import math
from typing import NamedTuple

from worker.messages import Capacity
from worker.scheduler.page_pool import PagePool
from worker.scheduler.page_table import PageTable
from worker.scheduler.sequence import Sequence


class PrefixHit(NamedTuple):
    """The result of a prefix cache lookup."""

    tokens: int
    tables: list[PageTable]  # by KV group, with the cached pages
    snapshot: list[int]  # pages of the recurrent state at its end
    snapshot_positions: list[int]  # positions at which to take snapshots

    @property
    def pages(self) -> list[int]:
        return [page for table in self.tables for page in table.pages] + self.snapshot


def miss(capacity: Capacity) -> PrefixHit:
    return PrefixHit(0, _empty_tables(capacity, 0), [], [])


def find_prefix(pool: PagePool, sequence: Sequence, capacity: Capacity) -> PrefixHit:
    """Find the longest cached prefix of a sequence. The caller must retain its pages."""
    step = math.lcm(*(group.page_tokens for group in capacity.kv_groups))
    longest = reusable = sequence.skippable // step * step
    for table in (table for table in _empty_tables(capacity, 0) if not table.group.window):
        size = table.group.page_tokens
        found = pool.find(sequence.page_keys(table, range(longest // size)))
        longest = len(found) * size // step * step
    hit, tokens = miss(capacity), longest
    while tokens and not hit.tokens:
        snapshot = pool.find(sequence.state_keys(tokens, capacity.state_pages))
        cuts_image = capacity.keeps_images_whole and sequence.image_around(tokens)
        if cuts_image or len(snapshot) < capacity.state_pages:
            tokens -= step
            continue
        tables = _cached_tables(pool, sequence, capacity, tokens)
        # Every hit that ends after a table's first missing page would need that page.
        if (end := min(table.end for table in tables)) == tokens:
            hit = PrefixHit(tokens, tables, snapshot, [])
        tokens = end // step * step
    if capacity.state_pages:
        # Two positions are worth a snapshot: where this prompt diverges from the cached KV, since
        # other prompts may too, and its last page boundary, where a chat's next turn resumes.
        hit.snapshot_positions.extend(at for at in {longest, reusable} if at > hit.tokens)
    return hit


def _cached_tables(
    pool: PagePool, sequence: Sequence, capacity: Capacity, tokens: int
) -> list[PageTable]:
    """The tables for a hit of `tokens`. Each has its pages up to the first that is not cached."""
    tables = _empty_tables(capacity, tokens)
    for table in tables:
        table.pages = pool.find(sequence.page_keys(table, range(table.first, table.published)))
    return tables


def _empty_tables(capacity: Capacity, computed: int) -> list[PageTable]:
    return [PageTable(index, group, computed) for index, group in enumerate(capacity.kv_groups)]


def publish(pool: PagePool, sequence: Sequence) -> None:
    """Add the sequence's full pages to the prefix cache, except any with a pending token."""
    known = min(sequence.computed, len(sequence.tokens))
    for table in sequence.tables:
        if (full := known // table.group.page_tokens) > table.published:
            indices, table.published = range(max(table.published, table.first), full), full
            for index, key in zip(indices, sequence.page_keys(table, indices), strict=True):
                pool.publish(table.pages[index - table.first], key)
    sequence.publish_at = min((t.published + 1) * t.group.page_tokens for t in sequence.tables)


def withdraw(pool: PagePool, sequence: Sequence, capacity: Capacity) -> None:
    """Remove all of the sequence's KV from the prefix cache."""
    for table in _empty_tables(capacity, len(sequence.tokens)):
        pool.withdraw(sequence.page_keys(table, range(table.published)))


def take_snapshot(pages: PagePool, sequence: Sequence) -> list[tuple[list[int], list[int]]]:
    """Add a sequence's current recurrent state to the prefix cache.

    Returns the (source pages, target pages) copy for the ranks to run. Returns no copy if the
    snapshot is already cached, or if making room would take more than evicting cached prefixes.
    """
    count = len(sequence.state)
    keys = list(sequence.state_keys(sequence.computed, count))
    if pages.available < count or len(pages.find(keys)) == count:
        return []
    pages.withdraw(keys)  # drop what remains of a partly evicted snapshot
    snapshot = pages.allocate(count)
    for page, key in zip(snapshot, keys, strict=True):
        pages.publish(page, key)
    pages.release(snapshot)
    return [(sequence.state, snapshot)]
