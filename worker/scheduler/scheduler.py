"""Continuous batching: chooses the sequences that run in each step, and allocates their pages.

As in vLLM, prefill and decode share one token budget, long prompts are prefilled in chunks, and a
preempted sequence is recomputed later. A request's adapter is loaded first, and the request is
admitted only when every rank has the adapter.

Ranks run steps in the order in which they are scheduled. So a page can be published to the prefix
cache as soon as the step that writes it is scheduled, and another sequence may read it in that same
step. A page can also be reallocated while the last step that used it is still in flight.
"""

from bisect import insort
from collections import deque
from typing import Any

from worker.messages import (
    Capacity,
    EngineCoreOutput,
    Request,
    SchedulerStats,
    SpeculationCosts,
)
from worker.scheduler import prefix_cache
from worker.scheduler.admission import Admission, Admitted
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.drafter import Draft
from worker.scheduler.encoder_cache import EncodedImage
from worker.scheduler.fair_queue import FairQueue
from worker.scheduler.images import ImageManager
from worker.scheduler.kv_manager import KVManager
from worker.scheduler.prefix_cache import PrefixHit
from worker.scheduler.progress import ProgressReporter
from worker.scheduler.sequence import Sequence
from worker.scheduler.speculator import Speculator
from worker.scheduler.step import NOT_FINITE, Chunk, ModelRunnerOutput, SchedulerOutput

# The share of the budget left after decodes that new short prompts may take ahead of running
# prefills.
SHORT_PROMPT_SHARE = 0.25
# The share of the token budget that prefills may take while tenants share the engine. A new request
# waits for the steps in flight, so one tenant's long steps would delay another's first token.
SHARED_PREFILL_SHARE = 0.25
OVERFLOWED = "the model's output overflowed; try another --dtype"


class Scheduler:
    """Schedules the steps of one engine. It is not thread-safe: only rank 0's step loop calls it.

    `max_num_seqs` limits the running sequences, `slots` the resident adapters, and `token_budget`
    the tokens in one step. `image_tokens` is the size of the cache of images' features. With
    `speculation`, steps may have drafts. Any `EngineCoreOutput` that a method returns is for the
    client.
    """

    def __init__(
        self,
        capacity: Capacity,
        max_num_seqs: int,
        slots: int,
        token_budget: int,
        image_tokens: int = 0,
        speculation: SpeculationCosts | None = None,
    ) -> None:
        self.capacity = capacity
        self.token_budget = token_budget
        self.cache = CacheManager(capacity, slots)
        self.pages, self.adapters = self.cache.pages, self.cache.adapters
        self._kv = KVManager(capacity, self.cache, token_budget)
        self.speculator = Speculator(speculation, capacity, self._kv)
        self.progress = ProgressReporter()
        self.sequences: dict[str, Sequence] = {}  # waiting and running, by request id
        self.running: list[Sequence] = []  # the most urgent first
        self.waiting = FairQueue(token_budget)
        self.images = ImageManager(capacity, self.waiting, image_tokens)
        self._free_req_indices = list(reversed(range(max_num_seqs)))
        self._admission = Admission(
            self.cache, self._kv, self.images, self.progress, self.running, self._free_req_indices
        )
        # The batches that are scheduled but not yet passed to `complete`, oldest first.
        self._in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()
        self._now = 0  # number of calls to `schedule`; the scheduler's only measure of time
        self._preemptions = self._batch_adapters = 0
        # State of the step that is being scheduled:
        self._step, self._budget, self._time = SchedulerOutput(), 0, 0.0
        self._batch: list[tuple[Sequence, Chunk]] = []

    def add(self, request: Request, time: float = 0) -> None:
        """Queue a request, whose id must not be in use. `time`, in seconds, is only for metrics.

        Raises `ValueError` if the prompt is empty, `max_tokens` is not positive, or the request
        could not fit even with the whole arena to itself. So every queued request can finish.
        """
        outputs = 0 if request.pooling else request.sampling.max_tokens
        room = self.capacity.room(request.adapter)
        has_result = request.pooling or outputs > 0
        if not (request.prompt and has_result and len(request.prompt) + outputs <= room):
            raise ValueError(
                f"a request needs a prompt, an output, and at most {room} tokens in all"
            )
        if request.images and self.capacity.image_refusal:
            raise ValueError(self.capacity.image_refusal)
        sequence = Sequence(request, self._now, self.waiting.arrive(request), time)
        self.sequences[request.id] = sequence
        self.waiting.queue_of(sequence).add(sequence)

    def reject_overflow(self, limit: int) -> list[EngineCoreOutput]:
        """Reject the waiting requests beyond `limit`, with the finish reason "full".

        Call this after `schedule` has admitted all it can. A sequence that waits only for its
        adapter or its grammar mask does not count against the limit if a req_index is free for it.
        """
        overflow = self.waiting.overflow(limit + self._admission.about_to_start)
        for sequence in overflow:
            self._end(sequence)
        return [EngineCoreOutput(sequence.request.id, finish="full") for sequence in overflow]

    def abort(self, request_id: str) -> None:
        """End a request without an output. An unknown or finished id is ignored."""
        if sequence := self.sequences.get(request_id):
            self._end(sequence)

    def on_adapter_loaded(self, digest: str, error: str) -> list[EngineCoreOutput]:
        """Record that every rank has finished loading an adapter. `error` is empty on success.

        After an error, the adapter is evicted and the requests that waited for it fail.
        """
        if not error:
            self.adapters.mark_ready(digest)
            return []
        # Compare whole adapters, not digests. A request with the same digest and another folder
        # refers to a repaired copy, so it stays queued and triggers a new load.
        failed = self.adapters.residents[digest].adapter
        users = [s for s in self.waiting.sequences if s.request.adapter == failed]
        cause = f"the adapter could not be loaded: {error}"
        outputs = [self._fail(user, cause)._replace(unloadable=True) for user in users]
        self.cache.evict_adapter(digest)
        return outputs

    def on_image_encoded(
        self, entry: EncodedImage, features: Any, error: str
    ) -> list[EngineCoreOutput]:
        """Record an image's features. After an error, the requests that waited for them fail."""
        entry.image, entry.features = None, features
        users = [s for s in self.waiting.sequences if entry in s.images.values()] if error else []
        return [self._fail(user, f"an image could not be encoded: {error}") for user in users]

    def on_mask(
        self, request_id: str, masks: list[bytes], error: BaseException | None
    ) -> list[EngineCoreOutput]:
        """Record the grammar bitmasks of a request's next tokens, or fail it on `error`."""
        if sequence := self.sequences.get(request_id):
            if isinstance(error, OSError):
                cause = f"the adapter's tokenizer could not be loaded: {error}"
                return [self._fail(sequence, cause)._replace(unloadable=True)]
            if error:
                cause = f"the constraint cannot be followed: {error}"
                return [self._fail(sequence, cause)._replace(unfollowable=True)]
            sequence.masks = masks
        return []

    def schedule(self, time: float = 0) -> SchedulerOutput:
        """Plan the next step: decodes, then prefill chunks, admissions, a prefetch and drafts.

        If the step has chunks, the caller must pass its result to `complete`. Several steps may be
        in flight, and they must complete in order. None may follow one that has drafts.
        """
        self._step, self._batch, self._budget = SchedulerOutput(), [], self.token_budget
        self._now, self._time = self._now + 1, time
        self._kv.begin_step(self.running, self._step)
        self._restart_for_long_rope()
        self.waiting.begin_step(self.running)
        self._preempt_for_fair_share()
        preemptions = self._preemptions
        # Decodes go first, so that a long prompt does not stall streaming. `_grow` may preempt
        # during this loop. That is safe, since it removes sequences only from the end of `running`,
        # where none has been scheduled yet.
        for sequence in self.running:
            may_run = sequence.runnable and self._budget and self._grow(sequence)
            if may_run and sequence.length - sequence.computed == 1:
                self._schedule_chunk(sequence)
        decoded = {sequence for sequence, _ in self._batch}
        prefilling = [s for s in self.running if s not in decoded and s.runnable]
        may_admit = self._preemptions == preemptions  # a preemption means that pages are short
        self._schedule_prefills(prefilling, may_admit)
        if may_admit:
            self._step.loads += self.cache.prefetch()
        if self._batch:
            if may_admit:
                self.speculator.add_drafts(self._batch, self._step, self._budget)
            # The LoRA kernels work on runs of adjacent rows that use the same adapter.
            self._batch.sort(key=lambda entry: entry[0].slot)
            self._step.chunks = [chunk for _, chunk in self._batch]
            self._in_flight.append(self._batch)
            self._batch_adapters = len({sequence.slot for sequence, _ in self._batch})
        return self._step

    def complete(self, runner_output: ModelRunnerOutput) -> list[EngineCoreOutput]:
        """Apply the result of the oldest step in flight, and return the requests' new outputs."""
        outputs = []
        for sequence, chunk in self._in_flight.popleft():
            if sequence.done:  # aborted or finished after this step was scheduled
                continue
            if chunk.logprob_rows:
                scores = runner_output.prompt_logprobs[chunk.req_index]
                sequence.prompt_logprobs[chunk.start :] = scores
            new = []
            if chunk.pools:
                values = runner_output.pooled[chunk.req_index]
                if values is None:
                    new = [self._overflow(sequence)]
                elif output := sequence.add_pooled(chunk, values):
                    new = [output]
            elif chunk.samples:
                new = self._take_tokens(sequence, chunk, runner_output)
            outputs += new
            if new and new[-1].finish:
                self._end(sequence)
            elif new:
                self.speculator.propose(sequence, len(self.running))
        return outputs

    def stats(self) -> SchedulerStats:
        held = self.adapters.held_pages
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting),
            pages=self.pages.count,
            kv_pages=self.pages.count - self.pages.available - held,
            adapter_pages=held,
            batch_adapters=self._batch_adapters,
            preemptions=self._preemptions,
            loads=self.adapters.loads,
            resident=self.adapters.ready,
            evictions=self.adapters.loads - len(self.adapters.residents),
            queued=self.waiting.digests,
            drafts=self.speculator.counts,
            adapter_drafts=self.speculator.histories.counts(),
        )

    def _take_tokens(
        self, sequence: Sequence, chunk: Chunk, results: ModelRunnerOutput
    ) -> list[EngineCoreOutput]:
        """Append a chunk's sampled tokens, up to the first that differs from its draft."""
        first = results.tokens[chunk.req_index], results.logprobs.get(chunk.req_index)
        if not chunk.draft:
            return [self._overflow(sequence) if first[0] == NOT_FINITE else sequence.append(*first)]
        outputs = []
        samples = first, *results.after_draft[chunk.req_index]
        for (token, logprobs), drafted in zip(samples, (*chunk.draft, None), strict=True):
            if token == NOT_FINITE:  # a later row may be the cause, so let plain decoding decide
                sequence.may_draft, sequence.draft = False, Draft()
                break
            outputs.append(output := sequence.append(token, logprobs))
            if output.finish or token != drafted:
                break
        self.speculator.settle(sequence, chunk, len(outputs))
        self.waiting.charge(sequence)
        return outputs

    def _schedule_prefills(self, prefilling: list[Sequence], may_admit: bool) -> None:
        """Give the rest of the budget to each tenant in turn: to its running prefills, then new."""
        if self.waiting.is_shared:
            self._budget = min(self._budget, max(1, int(SHARED_PREFILL_SHARE * self.token_budget)))
        if may_admit:
            self._admission.begin_scan(self._step, self._now, self._time)
        for tenant in self.waiting.in_order():
            own = [sequence for sequence in prefilling if self.waiting.of(sequence) is tenant]
            if own and may_admit:
                # Admit short prompts first, or one long prefill would delay all of them.
                rows = int(SHORT_PROMPT_SHARE * self._budget)
                self._start_within_budget(self._admission.admit_short(tenant, rows))
            for sequence in own:
                if self._budget:
                    self._schedule_chunk(sequence)
            if may_admit:
                self._start_within_budget(self._admission.admit(tenant))

    def _start_within_budget(self, admitted: Admitted) -> None:
        while self._budget and (next_one := next(admitted, None)):
            sequence, hit = next_one
            self._start(sequence, hit)
            self._schedule_chunk(sequence)

    def _preempt_for_fair_share(self) -> None:
        """Make room for a tenant that has far less than its share, at the cost of the largest."""
        while claimant := self.waiting.claimant(self.running):
            if not (victims := self._admission.victims_for(claimant)):
                return
            claimant.has_preempted = True
            for victim in victims:
                self._preempt(victim)

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Admit a waiting sequence: give it a req_index, its adapter and pages for its tokens."""
        self.waiting.queue_of(sequence).admit(sequence)
        self.progress.enter(sequence, "prefill", self._time)
        insort(self.running, sequence)
        if adapter := sequence.request.adapter:
            sequence.adapter = self.adapters.acquire(adapter.digest)
        sequence.loads = 0
        sequence.req_index = req_index = self._free_req_indices.pop()
        self._kv.start(sequence, hit, self._step)
        sequence.charged = max(sequence.charged, sequence.computed)
        if sequence.generated == 0:
            sequence.cached_tokens = sequence.computed
            sequence.queued_s = sequence.queued_s or self._time - sequence.arrival_time
        self._step.new_sequences.append(sequence.new_sequence(req_index))

    def _restart_for_long_rope(self) -> None:
        """Requeue the sequences that have just grown long, to be recomputed with other RoPE."""
        if limit := self.capacity.long_rope_after:
            outgrown = [s for s in self.running if s.length > limit and not s.rope_offset]
            for sequence in (s for s in outgrown if s.runnable):
                self._requeue(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Ensure that a sequence has pages for its next position, preempting if necessary.

        The least urgent sequences are preempted first. Returns false if `sequence` itself was.
        """
        tokens = self.images.least_end(sequence) if sequence.images else sequence.computed + 1
        while tokens > sequence.covered and not self._kv.cover(sequence, tokens, self._step):
            self._preempt(victim := self.running[-1])
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.waiting.queue_of(sequence).add(sequence)

    def _schedule_chunk(self, sequence: Sequence) -> None:
        """Add a sequence's next chunk to the step, and advance the sequence as if it had run.

        The chunk ends at the sequence's last token, at its next snapshot position, or where the
        token budget runs out. If a sliding window cannot get pages for all of that, it is shorter.
        """
        assert sequence.req_index is not None
        start, end = sequence.computed, sequence.length
        if sequence.snapshot_positions:
            if start in sequence.snapshot_positions:
                self._step.copies += prefix_cache.take_snapshot(self.pages, sequence)
            end = min((at for at in sequence.snapshot_positions if at > start), default=end)
        rows = min(end - start, self._budget, self._kv.max_chunk)
        while start + rows > sequence.covered and not self._kv.cover(
            sequence, start + rows, self._step
        ):
            rows = max(rows // 2, sequence.covered - start)
        if sequence.images:
            rows = self.images.add_to_chunk(sequence, rows, self._step)
        is_last, pools = start + rows == sequence.length, sequence.request.pooling is not None
        samples = is_last and not pools
        logprob_rows = rows - samples if rows > samples and sequence.needs_prompt_logprobs else 0
        self._batch.append(
            (sequence, Chunk(sequence.req_index, start, rows, samples, logprob_rows, pools))
        )
        if samples and sequence.masks:
            self._step.masks[sequence.req_index] = sequence.masks
        self._budget = max(0, self._budget - rows)
        sequence.computed += rows
        sequence.length += is_last
        self.waiting.charge(sequence)
        if sequence.computed >= sequence.publish_at:
            prefix_cache.publish(self.pages, sequence)

    def _release(self, sequence: Sequence) -> None:
        """Free a running sequence's req_index, pages and adapter. No other method frees them."""
        assert sequence.req_index is not None
        self.running.remove(sequence)
        self._free_req_indices.append(sequence.req_index)
        self.pages.release(sequence.pages)
        self.images.release(sequence)
        if sequence.request.adapter:
            self.adapters.release(sequence.request.adapter.digest)
        sequence.req_index, sequence.adapter = None, None
        sequence.tables, sequence.state, sequence.saved_state = [], [], []

    def _end(self, sequence: Sequence) -> None:
        """Remove a waiting or running sequence for good."""
        if sequence.req_index is None:
            self.waiting.queue_of(sequence).remove(sequence)
            self.images.release(sequence)
        else:
            self._release(sequence)
        self.speculator.learn(sequence)
        self.progress.forget(sequence)
        sequence.done = True
        del self.sequences[sequence.request.id]

    def _overflow(self, sequence: Sequence) -> EngineCoreOutput:
        # In a tiled kernel, an infinity can spread to the KV of earlier positions, so remove all of
        # the sequence's pages from the prefix cache.
        prefix_cache.withdraw(self.pages, sequence, self.capacity)
        return EngineCoreOutput(sequence.request.id, finish="error", error=OVERFLOWED)

    def _fail(self, sequence: Sequence, error: str) -> EngineCoreOutput:
        self._end(sequence)
        return EngineCoreOutput(sequence.request.id, finish="error", error=error)
