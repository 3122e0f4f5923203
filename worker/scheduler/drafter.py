"""Proposes draft tokens with no draft model, and estimates the chance that each is accepted.

There are two sources: the sequence's own text, as in vLLM's n-gram proposer, and the adapter's
earlier outputs, as in SuffixDecoding (Oliaro et al., 2024). Every proposal is compared with the
tokens that really follow, whether or not it was run. So the estimates improve at no cost.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from worker.messages import DraftCounts, Request
from worker.scheduler.suffix_index import CONTEXTS, Guess, SuffixIndex, as_text

MAX_DRAFT = 31  # tokens
LEARNED_TOKENS = 1024  # of each output. Indexing them holds up a step for a few milliseconds
# Limits on all histories together. A token takes 8 bytes.
MAX_HISTORIES, MAX_HISTORY_TOKENS = 4096, 1 << 22
TRIALS = 32  # an acceptance rate is the average of about this many of the latest trials
REPORTED = 64  # the most recently used histories, whose counts are reported

# What a guess rests on: its source, and buckets of `Guess.matched` and `Guess.share`.
Evidence = tuple[int, int, int]


class Draft(NamedTuple):
    tokens: tuple[int, ...] = ()
    chances: tuple[float, ...] = ()  # that each token, and all before it, are accepted


@dataclass
class History:
    """What one adapter has written for one tenant, and how often guesses about it were right."""

    outputs: SuffixIndex = field(default_factory=SuffixIndex)
    rates: dict[Evidence, tuple[float, int]] = field(default_factory=dict)  # with their trials
    counts: DraftCounts = field(default_factory=DraftCounts)

    def rate(self, evidence: Evidence, guess: Guess) -> float:
        """The acceptance rate of such guesses. It starts from a prior that counts as one trial."""
        if evidence not in self.rates:
            self.rates[evidence] = (
                min(0.9, 2 * guess.share * guess.matched / (guess.matched + 4)),
                1,
            )
        return self.rates[evidence][0]

    def record(self, evidence: Evidence, was_right: bool) -> None:
        rate, trials = self.rates[evidence]
        trials = min(trials + 1, TRIALS)
        self.rates[evidence] = rate + (was_right - rate) / trials, trials


class Histories:
    """The most recently used histories.

    A draft that is accepted makes an answer faster, which could reveal another's output. So only
    requests that may share cached prefixes share a history.
    """

    def __init__(self) -> None:
        self._by_key: OrderedDict[tuple[str | None, str, str], History] = OrderedDict()
        self._tokens = 0

    def of(self, request: Request) -> History:
        key = request.digest, request.tenant, request.cache_salt
        self._by_key[key] = history = self._by_key.pop(key, None) or History()
        while len(self._by_key) > MAX_HISTORIES or self._tokens > MAX_HISTORY_TOKENS:
            self._tokens -= len(self._by_key.popitem(last=False)[1].outputs)
        return history

    def learn(self, request: Request, output: Sequence[int]) -> None:
        outputs = self.of(request).outputs
        self._tokens -= len(outputs)
        outputs.add(as_text(output[:LEARNED_TOKENS]))
        self._tokens += len(outputs)

    def clear(self) -> None:
        self._by_key.clear()
        self._tokens = 0

    def counts(self) -> dict[str, DraftCounts]:
        """By digest, the counts of the adapters that were used last."""
        totals: dict[str, DraftCounts] = {}
        for (digest, _, _), history in islice(reversed(self._by_key.items()), REPORTED):
            if digest and history.counts.drafted:
                totals[digest] = totals.get(digest, DraftCounts()).plus(*history.counts)
        return totals


class Drafter:
    """Proposes drafts for one sequence."""

    def __init__(self, request: Request, history: History) -> None:
        self.history, self._request = history, request
        self._text = as_text(request.prompt)
        # The end of an earlier occurrence of the text's last `_matched` tokens.
        self._match_end = self._matched = 0
        self._proposals: list[list[tuple[int, Evidence]]] = []  # each source's last one

    def propose(self, tokens: list[int], least_chance: float) -> Draft:
        """The better source's draft after the sequence's `tokens`, down to `least_chance`."""
        new = tokens[len(self._text) :]
        self._score(new)
        self._extend(as_text(new))
        output = self._text[max(len(self._request.prompt), len(tokens) - CONTEXTS[-1]) :]
        sources = self._own_continuation(), self.history.outputs.continuation(output)
        drafts = [self._draft(*source, least_chance) for source in enumerate(sources)]
        return max(drafts, key=lambda draft: sum(draft.chances))

    def _score(self, new: list[int]) -> None:
        """Compare the last proposals with the tokens that followed, up to their first errors."""
        while self._proposals:
            for (token, evidence), actual in zip(self._proposals.pop(), new, strict=False):
                self.history.record(evidence, token == actual)
                if token != actual:
                    break

    def _extend(self, new: str) -> None:
        """Append to the text. Follow the present match while it holds, or else search anew."""
        self._text = text = self._text + new
        if self._matched and text.startswith(new, self._match_end):
            self._match_end, self._matched = self._match_end + len(new), self._matched + len(new)
            return
        # A longer match ends no later than a shorter one, so this passes over the text only once.
        self._match_end, self._matched = len(text) - 1, 0
        for length in range(1, CONTEXTS[-1] + 1):
            if (start := text.rfind(text[-length:], 0, self._match_end)) < 0:
                return
            self._match_end, self._matched = start + length, length

    def _own_continuation(self) -> Iterator[Guess]:
        if self._matched:  # `cycle` continues a loop that is shorter than a draft
            following = cycle(self._text[self._match_end : self._match_end + MAX_DRAFT])
            for matched, token in enumerate(following, self._matched):
                yield Guess(ord(token), matched, 0.5)

    def _draft(self, source: int, guesses: Iterator[Guess], least_chance: float) -> Draft:
        chance, tokens, chances = 1.0, [], []
        self._proposals.append(proposal := [])
        for guess in islice(guesses, MAX_DRAFT):
            evidence = source, bisect_right(CONTEXTS, guess.matched), int(4 * guess.share)
            chance *= self.history.rate(evidence, guess)
            proposal.append((guess.token, evidence))
            # Nothing is sampled after a stop token, so it needs no row.
            if chance < least_chance or guess.token in self._request.sampling.stop_tokens:
                break
            tokens.append(guess.token)
            chances.append(chance)
        return Draft(tuple(tokens), tuple(chances))
