"""A model of the ranks, for simulations.

It writes into each page who wrote it, and reads every page that a real kernel would. So a page
that is given away too early, or a wrong prefix hit, shows as a wrong read.
"""

import zlib
from collections import Counter
from functools import reduce
from itertools import accumulate

from lora.directory import NO_ADAPTER
from worker.messages import Logprobs
from worker.scheduler.drafter import Draft
from worker.scheduler.step import ModelRunnerOutput

STOP = 0


def fold(state, token):
    return hash((state, token))


def start_state(adapter, rope_offset):
    return hash((int(adapter.digest) if adapter else -5, rope_offset))


def features_of(image, adapter):
    """Python's hash of a string differs by process, so a seed would not replay with it."""
    tower = adapter.digest if adapter and adapter.adapts_tower else ""
    return zlib.crc32(f"{image.digest}/{tower}".encode())


def embedded(request):
    """The prompt, with each image's features in place of its placeholders."""
    inputs = list(request.prompt)
    for image in request.images:
        inputs[image.start : image.end] = [features_of(image, request.adapter)] * image.tokens
    return inputs


def expected_tokens(request, long_rope_after=0):
    tokens, state = [], None
    while len(tokens) < request.sampling.max_tokens and STOP not in tokens:
        length = len(request.prompt) + len(tokens)
        if state is None or length == long_rope_after + 1:
            start = start_state(request.adapter, long_rope_after * (length > long_rope_after))
            state = reduce(fold, embedded(request) + tokens, start)
        tokens.append(state % 40)
        state = fold(state, tokens[-1])
    return tokens


def expected_states(request, long_rope_after):
    start = start_state(request.adapter, long_rope_after * (len(request.prompt) > long_rope_after))
    states = list(accumulate(embedded(request), fold, initial=start))[1:]
    return [states[at] for at in request.pooling.positions]


class FakeRanks:
    def __init__(self, groups):
        self.groups, self.admitted = groups, {}
        self.memory, self.slots, self.sequences, self.tables, self.loading = {}, {}, {}, {}, {}

    def run(self, step):
        for sources, targets in step.copies:
            self.memory |= {
                target: self.memory[source] for source, target in zip(sources, targets, strict=True)
            }
        for load in step.loads:
            assert load.adapter.digest not in self.loading
            self.loading[load.adapter.digest] = self.slots[load.slot] = load
            self.memory |= dict.fromkeys(load.pages, load.adapter.digest)
        for new_sequence in step.new_sequences:
            self.sequences[new_sequence.req_index] = (
                new_sequence.slot,
                list(new_sequence.tokens),
                new_sequence.state_pages,
                new_sequence.rope_offset,
            )
            self.admitted[new_sequence.req_index] = new_sequence
        for chunk in step.chunks:
            if chunk.draft:
                self.sequences[chunk.req_index][1][chunk.start + 1 :] = chunk.draft
            self.embed_images(chunk, step.features)
        assert len({edit[:3] for edit in step.page_edits}) == len(step.page_edits)
        self.tables |= {edit[:3]: edit[3] for edit in step.page_edits}
        # As in a real layer, all of a step's KV is written before any is read.
        states = {chunk.req_index: self.write(chunk) for chunk in step.chunks}
        outcome = ModelRunnerOutput()
        for req_index, start, rows, samples, logprob_rows, pools, draft in step.chunks:
            for index, (page_tokens, window, _) in enumerate(self.groups):
                for position in range(max(0, start + 1 - window) if window else 0, start + rows):
                    page = self.memory[self.tables[index, req_index, position // page_tokens]]
                    assert page[index, position] == states[req_index][position]
            if pools:
                wanted = self.admitted[req_index].pooling.positions
                positions = range(max(start, wanted.start), min(start + rows, wanted.stop))
                outcome.pooled[req_index] = [states[req_index][at] for at in positions]
            if samples:
                tokens = [state % 40 for state in states[req_index][-1 - len(draft) :]]
                outcome.tokens[req_index] = tokens[0]
                outcome.after_draft[req_index] = [(token, None) for token in tokens[1:]]
                self.sequences[req_index][1][start + rows - len(draft) :] = tokens
            outcome.prompt_logprobs[req_index] = [
                Logprobs(0, start + i, []) for i in range(logprob_rows)
            ]
        for load in [*self.loading.values(), *(self.load_of(chunk) for chunk in step.chunks)]:
            assert not load or all(self.memory[page] == load.adapter.digest for page in load.pages)
        return outcome

    def embed_images(self, chunk, features):
        """A chunk's images take the step's features. Earlier ones must be right in the KV."""
        tokens, load = self.sequences[chunk.req_index][1], self.load_of(chunk)
        end = chunk.start + chunk.rows
        images = self.admitted[chunk.req_index].images
        for image in (image for image in images if image.start < end):
            if image.end <= chunk.start:
                value = features_of(image, load and load.adapter)
            else:
                value = features[chunk.req_index, image.start]
                assert not self.groups[0].image_tokens or chunk.start <= image.start
                assert not self.groups[0].image_tokens or image.end <= end
            tokens[image.start : image.end] = [value] * image.tokens

    def load_of(self, chunk):
        slot = self.sequences[chunk.req_index][0]
        return None if slot == NO_ADAPTER else self.slots[slot]

    def holds(self, page, group, position, state):
        content = self.memory.get(page)
        return isinstance(content, dict) and content.get((group, position)) == state

    def write(self, chunk):
        load = self.load_of(chunk)
        _, tokens, state_pages, rope_offset = self.sequences[chunk.req_index]
        assert not load or load.adapter.digest not in self.loading
        assert len(tokens) >= chunk.start + chunk.rows
        states = [start_state(load and load.adapter, rope_offset)]
        for position, token in enumerate(tokens[: chunk.start + chunk.rows]):
            states.append(fold(states[-1], token))
            for index, (page_tokens, *_) in enumerate(
                self.groups if position >= chunk.start else ()
            ):
                page = self.tables[index, chunk.req_index, position // page_tokens]
                # After a rejected draft, a published page may get the same value again.
                if position % page_tokens == 0 and not self.holds(
                    page, index, position, states[-1]
                ):
                    self.memory[page] = {}
                self.memory[page][index, position] = states[-1]
        for index, page in enumerate(state_pages):
            assert chunk.start == 0 or self.memory[page] == (index, states[chunk.start])
            self.memory[page] = index, states[-1]
        return states[1:]


def check_conservation(scheduler, max_num_seqs):
    residents = scheduler.adapters.residents.values()
    held = Counter(page for owner in [*scheduler.running, *residents] for page in owner.pages)
    assert scheduler.pages.users == [held[page] for page in range(scheduler.capacity.pages)]
    assert scheduler.pages.available == scheduler.capacity.pages - len(held)
    assert (
        len({sequence.req_index for sequence in scheduler.running})
        == len(scheduler.running)
        <= max_num_seqs
    )
    for resident in residents:
        assert resident.users == sum(s.adapter is resident for s in scheduler.running)
    entries = Counter(e for s in scheduler.sequences.values() for e in s.images.values())
    assert all(entry.users == count for entry, count in entries.items())
    assert len(residents) <= 1 or scheduler.adapters.held_pages <= 0.75 * scheduler.capacity.pages


def noisy_oracle(outputs_of, draw, wrong_token=39):
    """A `Drafter.propose` that drafts each request's true output, with some errors."""

    def propose(self, tokens, least_chance):
        request = self._request
        ahead = outputs_of(request)[len(tokens) - len(request.prompt) :] + [wrong_token] * 3
        draft = [wrong_token if draw.random() < 0.15 else token for token in ahead]
        del draft[draw.choice([0, 1, 3, 8, 31]) :]
        return Draft(tuple(draft), tuple(0.99**depth for depth in range(1, len(draft) + 1)))

    return propose
