"""Prefix caching: finds the cached pages from which a sequence can resume.

Attention can resume at any page boundary. A recurrent layer (GatedDeltaNet) can resume only from a
snapshot: a copy of its state at exactly that position. Snapshots are large, so they are taken only
at positions where a later request is likely to resume.
"""

from dataclasses import dataclass, field

from worker.messages import PAGE_TOKENS
from worker.scheduler.page_pool import PagePool
from worker.scheduler.sequence import Sequence


@dataclass(frozen=True)
class PrefixHit:
    """The result of a prefix cache lookup. The default value is a miss."""

    pages: list[int] = field(default_factory=list)  # KV pages of the cached prefix
    snapshot: list[int] = field(default_factory=list)  # pages of the recurrent state at its end
    snapshot_positions: list[int] = field(
        default_factory=list
    )  # positions at which to take snapshots


def find_prefix(pages: PagePool, sequence: Sequence, state_pages: int) -> PrefixHit:
    """Find the longest cached prefix of a sequence. The caller must retain the pages to use them.

    `state_pages` is the size of a snapshot, or 0 for a model with no recurrent layers.
    """
    # The last token must run, to produce logits. With prompt logprobs, every token must.
    reusable = 0 if sequence.needs_prompt_logprobs else (sequence.length - 1) // PAGE_TOKENS
    found = pages.find(map(sequence.page_key, range(reusable)))
    if not state_pages:
        return PrefixHit(found)
    # Shorten the hit until it ends at a complete snapshot.
    count, snapshot = len(found), []
    while (
        count and len(snapshot := pages.find(sequence.state_keys(count, state_pages))) < state_pages
    ):
        count -= 1
    # Two positions are worth a snapshot: where this prompt diverges from the cached KV, since other
    # prompts may diverge there too, and its last page boundary, where a chat's next turn resumes.
    snapshot_positions = [at * PAGE_TOKENS for at in {len(found), reusable} if at > count]
    return PrefixHit(found[:count], snapshot if count else [], snapshot_positions)


def take_snapshot(pages: PagePool, sequence: Sequence) -> list[tuple[list[int], list[int]]]:
    """Add a sequence's current recurrent state to the prefix cache.

    Returns the (source pages, target pages) copy for the ranks to run. Returns no copy if the
    snapshot is already cached, or if making room would take more than evicting cached prefixes.
    """
    count = len(sequence.state)
    keys = list(sequence.state_keys(sequence.computed // PAGE_TOKENS, count))
    if pages.available < count or len(pages.find(keys)) == count:
        return []
    pages.withdraw(keys)  # drop what remains of a partly evicted snapshot
    snapshot = pages.allocate(count)
    for page, key in zip(snapshot, keys, strict=True):
        pages.publish(page, key)
    pages.release(snapshot)
    return [(sequence.state, snapshot)]
