"""Continuous batching: who runs in each step, and on which pages. No tensors and no clock.

Steps run in the order in which they are planned. So a page may be read by the very step that
writes it, and may be given away while the last step that used it is still in flight.
"""

from bisect import insort
from collections import deque

from worker.messages import (
    PAGE_TOKENS,
    Adapter,
    Capacity,
    EngineCoreOutput,
    Request,
    SchedulerStats,
)
from worker.scheduler.adapter_cache import ASSIGNED
from worker.scheduler.cache_manager import CacheManager
from worker.scheduler.prefix_cache import PrefixHit, find_prefix, take_snapshot
from worker.scheduler.queue import WaitingQueue
from worker.scheduler.sequence import Sequence
from worker.scheduler.step import NOT_FINITE, Chunk, ModelRunnerOutput, SchedulerOutput

PATIENCE = 64  # steps for which a request that waits for adapter room may be overtaken
EXTRA_LOADS = 3  # beyond one for each free seat, so that a slow load holds up no other
SHORT_SHARE = 0.25  # of a step's budget, that short prompts may take ahead of longer ones


class Scheduler:
    def __init__(
        self, capacity: Capacity, max_num_seqs: int, slots: int, token_budget: int
    ) -> None:
        self.capacity = capacity
        self.token_budget = token_budget
        self.cache = CacheManager(capacity, slots)
        self.pages, self.adapters = self.cache.pages, self.cache.adapters
        self.sequences: dict[str, Sequence] = {}
        self.running: list[Sequence] = []  # the most urgent first
        self.waiting = WaitingQueue()
        self._free_req_indices = list(reversed(range(max_num_seqs)))
        self._in_flight: deque[list[tuple[Sequence, Chunk]]] = deque()
        self._now = 0
        self._preemptions = self._batch_adapters = 0
        self._unready = 0  # waiting sequences that lack only their adapter or their first mask
        # The step being planned:
        self._step, self._budget = SchedulerOutput(), 0
        self._batch: list[tuple[Sequence, Chunk]] = []

    def add(self, request: Request) -> None:
        """Queue a request. One that is accepted can always finish, if need be alone."""
        needed = len(request.prompt) + request.sampling.max_tokens
        room = self.capacity.room(request.adapter)
        if not 0 < len(request.prompt) < needed <= room:
            raise ValueError(
                f"a request needs a prompt, an output, and at most {room} tokens in all"
            )
        sequence = Sequence(request, self._now, self.waiting.place(request))
        self.sequences[request.id] = sequence
        self.waiting.add(sequence)

    def shed(self, limit: int) -> list[EngineCoreOutput]:
        """Turn away what is left past the queue's limit, once a step has admitted all it could."""
        overflow = self.waiting.overflow(limit + min(self._unready, len(self._free_req_indices)))
        for sequence in overflow:
            self._end(sequence)
        return [EngineCoreOutput(sequence.request.id, finish="full") for sequence in overflow]

    def abort(self, request_id: str) -> None:
        if sequence := self.sequences.get(request_id):
            self._end(sequence)

    def loaded(self, digest: str, error: str) -> list[EngineCoreOutput]:
        """Take note that every rank is done with a load."""
        if not error:
            self.adapters.mark_ready(digest)
            return []
        # A request that names another folder has a mended copy, which is yet to be tried.
        failed = self.adapters.residents[digest].adapter
        users = [s for s in self.waiting.sequences if s.request.adapter == failed]
        cause = f"the adapter could not be loaded: {error}"
        outputs = [self._fail(user, cause)._replace(unloadable=True) for user in users]
        self.cache.evict_adapter(digest)
        return outputs

    def masked(
        self, request_id: str, allowed: bytes, error: BaseException | None
    ) -> list[EngineCoreOutput]:
        """Take a guide's word on a sequence's next token."""
        if sequence := self.sequences.get(request_id):
            if isinstance(error, OSError):
                cause = f"the adapter's tokenizer could not be loaded: {error}"
                return [self._fail(sequence, cause)._replace(unloadable=True)]
            if error:
                cause = f"the constraint cannot be followed: {error}"
                return [self._fail(sequence, cause)._replace(unfollowable=True)]
            sequence.mask = allowed
        return []

    def schedule(self) -> SchedulerOutput:
        """Plan a step. If it has chunks, its outcome is owed to `complete`, in order."""
        self._step, self._batch, self._budget = SchedulerOutput(), [], self.token_budget
        self._now += 1
        preemptions = self._preemptions
        # Decoding goes first, so that a long prompt stalls no stream. Preemption shortens the list
        # only from the end, which this loop has not reached.
        for sequence in self.running:
            decoding = sequence.length - sequence.computed == 1
            if decoding and sequence.runnable and self._budget and self._grow(sequence):
                self._run(sequence)
        decoded = {sequence for sequence, _ in self._batch}
        prefilling = [s for s in self.running if s not in decoded and s.runnable]
        may_admit = self._preemptions == preemptions
        if prefilling and may_admit:  # or one long prompt would hold up every short one
            self._admit(short_rows=int(SHORT_SHARE * self._budget))
        for sequence in prefilling:
            if self._budget:
                self._run(sequence)
        if may_admit:
            self._admit()
            self._step.loads += self.cache.prefetch()
        if self._batch:
            self._batch.sort(key=lambda entry: entry[0].slot)  # rows of one adapter lie together
            self._step.chunks = [chunk for _, chunk in self._batch]
            self._in_flight.append(self._batch)
            self._batch_adapters = len({sequence.slot for sequence, _ in self._batch})
        return self._step

    def complete(self, runner_output: ModelRunnerOutput) -> list[EngineCoreOutput]:
        """Take the outcome of the oldest step in flight."""
        outputs = []
        for sequence, chunk in self._in_flight.popleft():
            if sequence.done:
                continue
            if chunk.scored:
                sequence.prompt_logprobs[chunk.start :] = runner_output.prompt_logprobs[
                    chunk.req_index
                ]
            if not chunk.samples:
                continue
            if (token := runner_output.tokens[chunk.req_index]) == NOT_FINITE:
                # In a tiled product, an infinity can reach the KV of earlier positions.
                self.pages.withdraw(map(sequence.page_key, range(sequence.published)))
                outputs.append(
                    self._fail(sequence, "the model's output overflowed; try another --dtype")
                )
                continue
            outputs.append(sequence.append(token, runner_output.logprobs.get(chunk.req_index)))
            if outputs[-1].finish:
                self._end(sequence)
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
        )

    def _admit(self, short_rows: int | None = None) -> None:
        """Seat waiting sequences in order, passing over those that cannot run yet.

        With `short_rows`, stop at the first whose tokens would take the total past that.
        """
        index, loading, adapters_wait = 0, set[str](), False
        self._unready = 0
        while index < len(self.waiting) and self._free_req_indices and self._budget:
            sequence = self.waiting.sequences[index]
            adapter = sequence.request.adapter
            resident = self.adapters.residents.get(adapter.digest) if adapter else None
            if sequence.pending:
                return
            if adapter and (adapters_wait or not self.cache.within_adapter_limits(adapter)):
                # Once it has waited long enough, the busy adapters get no more sequences.
                adapters_wait |= self._now - sequence.arrival > PATIENCE
            elif adapter and not (resident and resident.ready):
                if resident is None and self._may_load(adapter, len(loading)):
                    if self._room_for(sequence) is None:
                        return
                    self._step.loads.append(self.cache.load_adapter(adapter))
                    sequence.loads += 1
                loading.add(adapter.digest)
                self._unready += 1
                if sequence.loads > 1:  # those that passed it got its adapter evicted before
                    return
            elif not sequence.runnable:
                self._unready += 1
            else:
                if short_rows is not None and (short_rows := short_rows - sequence.length) < 0:
                    return
                if (hit := self._room_for(sequence)) is None:
                    return
                self._start(sequence, hit)
                self._run(sequence)
                continue
            index += 1

    def _may_load(self, adapter: Adapter, ahead: int) -> bool:
        """`ahead` loads are under way. A load beyond the free seats evicts no planned adapter."""
        extra = ahead - len(self._free_req_indices)
        return extra < 0 or (
            extra < EXTRA_LOADS and self.cache.fits_by_evicting_below(adapter, ASSIGNED)
        )

    def _room_for(self, sequence: Sequence) -> PrefixHit | None:
        """The cached prefix to go on from, if a sequence's adapter and all its tokens fit."""
        state_pages = self.capacity.state_pages
        hit = find_prefix(self.pages, sequence, state_pages)
        fresh = sequence.pages_needed - len(hit.pages)
        spare = self.cache.spare_pages(sequence.request.adapter) - state_pages
        if fresh + sum(self.pages.users[page] == 0 for page in hit.pages + hit.snapshot) <= spare:
            return hit
        # There may be room for all but the snapshot.
        return PrefixHit() if hit.snapshot and sequence.pages_needed <= spare else None

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Give a waiting sequence its seat, its adapter and pages for all its tokens."""
        request, state_pages = sequence.request, self.capacity.state_pages
        fresh = sequence.pages_needed - len(hit.pages)
        self.waiting.admit(sequence)
        insort(self.running, sequence)
        self.pages.retain(hit.pages + hit.snapshot)
        if request.adapter:
            sequence.adapter = self.adapters.acquire(request.adapter.digest)
        sequence.loads = 0
        sequence.req_index = req_index = self._free_req_indices.pop()
        sequence.published, sequence.computed = len(hit.pages), len(hit.pages) * PAGE_TOKENS
        sequence.state, sequence.checkpoints = self.cache.allocate(state_pages), hit.checkpoints
        if sequence.generated == 0:
            sequence.cached_tokens = sequence.computed
        self._attach(sequence, hit.pages + self.cache.allocate(fresh))
        if hit.snapshot:
            self._step.copies.append((hit.snapshot, sequence.state))
            self.pages.release(hit.snapshot)
        self._step.new_sequences.append(sequence.new_sequence(req_index))

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for one more position, by preempting the least urgent if need be."""
        if sequence.computed < len(sequence.pages) * PAGE_TOKENS:
            return True
        while self.cache.spare_pages() == 0:
            victim = self.running[-1]
            self._release(victim)
            self.waiting.add(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        self._attach(sequence, self.cache.allocate(1))
        return True

    def _attach(self, sequence: Sequence, pages: list[int]) -> None:
        assert sequence.req_index is not None
        for index, page in enumerate(pages, len(sequence.pages)):
            self._step.page_edits.append((sequence.req_index, index, page))
        sequence.pages += pages

    def _run(self, sequence: Sequence) -> None:
        assert sequence.req_index is not None
        start, end = sequence.computed, sequence.length
        if sequence.checkpoints:
            if start in sequence.checkpoints:
                self._step.copies += take_snapshot(self.pages, sequence)
            end = min((at for at in sequence.checkpoints if at > start), default=end)
        rows = min(end - start, self._budget)
        samples = start + rows == sequence.length
        scored = rows - samples if rows > samples and sequence.scores_prompt else 0
        self._batch.append((sequence, Chunk(sequence.req_index, start, rows, samples, scored)))
        if samples and sequence.mask:
            self._step.masks[sequence.req_index], sequence.mask = sequence.mask, b""
        self._budget -= rows
        sequence.computed += rows
        sequence.length += samples
        if sequence.computed // PAGE_TOKENS > sequence.published:
            self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        """Offer the prefix cache each page that is full, once its tokens are known."""
        while sequence.published < min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS:
            index = sequence.published
            self.pages.publish(sequence.pages[index], sequence.page_key(index))
            sequence.published += 1

    def _release(self, sequence: Sequence) -> None:
        """The one place where a sequence gives back what it holds."""
        assert sequence.req_index is not None
        self.running.remove(sequence)
        self._free_req_indices.append(sequence.req_index)
        self.pages.release(sequence.pages + sequence.state)
        if sequence.request.adapter:
            self.adapters.release(sequence.request.adapter.digest)
        sequence.req_index, sequence.adapter, sequence.pages, sequence.state = None, None, [], []

    def _end(self, sequence: Sequence) -> None:
        if sequence.req_index is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)
        sequence.done = True
        del self.sequences[sequence.request.id]

    def _fail(self, sequence: Sequence, error: str) -> EngineCoreOutput:
        self._end(sequence)
        return EngineCoreOutput(sequence.request.id, finish="error", error=error)
