"""Speculative decoding: chooses which draft tokens a step runs, and rolls back the rejected ones.

A draft's tokens are extra rows of a decode's chunk. A token is sampled after each row, with the
random number of its position, and a draft token is accepted if it equals the token sampled before
it. So the output is the one that plain decoding gives, at any temperature.

A step with drafts must be completed before the next is scheduled, since the accepted tokens decide
both the next positions and the next drafts.
"""

from collections import Counter

from worker.messages import Capacity, DraftCounts, SpeculationCosts
from worker.scheduler.drafter import Draft, Drafter, Histories
from worker.scheduler.kv_manager import KVManager
from worker.scheduler.sequence import Sequence
from worker.scheduler.step import Chunk, SchedulerOutput

Batch = list[tuple[Sequence, Chunk]]


class Speculator:
    """With no `costs`, it drafts nothing."""

    def __init__(self, costs: SpeculationCosts | None, capacity: Capacity, kv: KVManager) -> None:
        self._costs, self._capacity, self._kv = costs, capacity, kv
        self.histories, self.counts = Histories(), DraftCounts()

    def propose(self, sequence: Sequence, running: int) -> None:
        """Set a sequence's draft after it has got new tokens, while `running` sequences run."""
        sequence.draft = Draft()
        if self._costs and running < self._costs.max_rows and sequence.may_draft:
            request = sequence.request
            sequence.drafter = sequence.drafter or Drafter(request, self.histories.of(request))
            least_chance = running / (self._costs.fixed_rows + running)
            sequence.draft = sequence.drafter.propose(sequence.tokens, least_chance)

    def add_drafts(self, batch: Batch, step: SchedulerOutput, budget: int) -> None:
        """Extend the decodes of `batch` by the draft tokens that pay, within `budget` more rows."""
        if not self._costs:
            return
        room = min(budget, self._costs.max_rows - sum(chunk.rows for _, chunk in batch))
        decodes = (i for i, (_, chunk) in enumerate(batch) if chunk.rows == 1 and chunk.samples)
        drafts = {i: self._usable(batch[i][0], step) for i in decodes} if room > 0 else {}
        for index, depth in _depths(drafts, room, self._costs).items():
            sequence, chunk = batch[index]
            if depth := self._kv.reserve_draft(sequence, depth, step):
                draft = drafts[index].tokens[:depth]
                batch[index] = sequence, chunk._replace(rows=1 + depth, draft=draft)

    def settle(self, sequence: Sequence, chunk: Chunk, kept: int) -> None:
        """Advance a sequence past a chunk with a draft, from which it has `kept` so many tokens."""
        assert sequence.drafter is not None
        history, accepted = sequence.drafter.history, max(0, kept - 1)
        history.counts = history.counts.plus(len(chunk.draft), accepted)
        self.counts = self.counts.plus(len(chunk.draft), accepted)
        sequence.length, sequence.computed = len(sequence.tokens), chunk.start + kept
        self._kv.settle_draft(sequence, chunk.start, is_whole=kept == chunk.rows)

    def learn(self, sequence: Sequence) -> None:
        """Add the output of a sequence that has ended to its adapter's history."""
        output = sequence.tokens[len(sequence.request.prompt) :]
        if self._costs and len(output) > 1:
            self.histories.learn(sequence.request, output)

    def _usable(self, sequence: Sequence, step: SchedulerOutput) -> Draft:
        """The part of a sequence's draft that can follow the decode that is being scheduled."""
        assert sequence.req_index is not None
        most = sequence.full_length - sequence.length
        if self._capacity.long_rope_after and not sequence.rope_offset:
            most = min(most, self._capacity.long_rope_after - sequence.computed)
        if masks := step.masks.get(sequence.req_index):
            most = min(most, len(masks) - 1)
        # The draft's first token stands for any that the previous step has yet to return.
        usable = slice(skipped := sequence.pending - 1, skipped + most)
        return Draft(sequence.draft.tokens[usable], sequence.draft.chances[usable])


def _depths(drafts: dict[int, Draft], room: int, costs: SpeculationCosts) -> Counter[int]:
    """How many tokens of each draft give the most expected tokens for the step's time."""
    tokens, time = float(len(drafts)), costs.fixed_rows + len(drafts)
    plain_rate, depths = tokens / time, Counter[int]()
    candidates = [(chance, index) for index, own in drafts.items() for chance in own.chances]
    for chance, index in sorted(candidates, reverse=True)[: max(room, 0)]:
        if chance <= tokens / time:
            break
        tokens, time = tokens + chance, time + 1
        depths[index] += 1
    return depths if tokens / time > plain_rate * (1 + costs.overhead) else Counter()
