"""Resuming a sequence from cached pages.

KV can be resumed at any page. Recurrent state needs a snapshot at that very position, and is large,
so snapshots are taken only where a later request is likely to resume.
"""

from dataclasses import dataclass, field

from worker.messages import PAGE_TOKENS
from worker.scheduler.page_pool import PagePool
from worker.scheduler.sequence import Sequence


@dataclass(frozen=True)
class PrefixHit:
    pages: list[int] = field(default_factory=list)
    snapshot: list[int] = field(default_factory=list)
    checkpoints: list[int] = field(default_factory=list)  # where new snapshots would pay


def find_prefix(pages: PagePool, sequence: Sequence, state_pages: int) -> PrefixHit:
    # The last token is always run, for its logits; so is every position that is to be scored.
    reusable = 0 if sequence.scores_prompt else (sequence.length - 1) // PAGE_TOKENS
    found = pages.find(map(sequence.page_key, range(reusable)))
    if not state_pages:
        return PrefixHit(found)
    count, snapshot = len(found), []
    while (
        count and len(snapshot := pages.find(sequence.state_keys(count, state_pages))) < state_pages
    ):
        count -= 1
    # Where this prompt parts from a cached one, others may too; and a next turn extends its end.
    checkpoints = [at * PAGE_TOKENS for at in {len(found), reusable} if at > count]
    return PrefixHit(found[:count], snapshot if count else [], checkpoints)


def take_snapshot(pages: PagePool, sequence: Sequence) -> list[tuple[list[int], list[int]]]:
    """The copy that caches a sequence's state as it is now, if that costs no one their pages."""
    count = len(sequence.state)
    keys = list(sequence.state_keys(sequence.computed // PAGE_TOKENS, count))
    if pages.available < count or len(pages.find(keys)) == count:
        return []
    pages.withdraw(keys)
    snapshot = pages.allocate(count)
    for page, key in zip(snapshot, keys, strict=True):
        pages.publish(page, key)
    pages.release(snapshot)
    return [(sequence.state, snapshot)]
