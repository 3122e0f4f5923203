"""A grammar as a request carries it, and llguidance's matcher for it, which runs in rank 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Condition

from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLTokenizer

from cluster.state.storage import local_copy
from cluster.text.grammar_check import LIMITS

REMEMBERED_VOCABULARIES = 8
REMEMBERED_GRAMMARS = 32


@dataclass(frozen=True)
class TokenSource:
    """The base model's tokenizer, or else that in an adapter's stored files."""

    model: str
    digest: str = ""
    location: str = field(default="", compare=False)
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Grammar:
    lark: str
    source: TokenSource

    def matcher(self, stop_tokens: frozenset[int]) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self, stop_tokens)


class LlguidanceMatcher:
    def __init__(self, grammar: Grammar, stop_tokens: frozenset[int]) -> None:
        self._grammar, self._stop_tokens = grammar, stop_tokens
        self._matcher: LLMatcher | None = None  # made on first use, which is off the step loop
        self._own_stops: list[int] = []

    def after(self, tokens: Sequence[int]) -> bytes:
        if self._matcher is None:
            fresh, self._own_stops = _compiled(self._grammar)
            self._matcher = fresh.deep_copy()
        self._matcher.consume_tokens(list(tokens))
        allowed = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error().partition("\n")[0])
        # A vocabulary is shared, and the tokens that end a sequence are each request's own.
        for token in self._own_stops:
            allowed[token // 8] &= ~(1 << token % 8)
        for token in self._stop_tokens if self._matcher.is_accepting() else ():
            allowed += bytes(max(0, token // 8 + 1 - len(allowed)))
            allowed[token // 8] |= 1 << token % 8
        if allowed.count(0) == len(allowed):
            raise ValueError("it allows no token here")
        return bytes(allowed)


@cached(LRUCache(REMEMBERED_GRAMMARS), condition=Condition())
def _compiled(grammar: Grammar) -> tuple[LLMatcher, list[int]]:
    """A matcher to copy, and the tokens with which it would end."""
    source = grammar.source
    words = _adapters_vocabulary(source) if source.digest else base_vocabulary(source.model)
    return LLMatcher(words, grammar.lark, log_level=0, limits=LIMITS), words.eos_tokens


@cached({}, condition=Condition())
def base_vocabulary(model: str) -> LLTokenizer:
    """Raises `ValueError`. It holds the GIL for long, so a rank calls it as it starts."""
    # Imported late, since a replica passes grammars on and should not load torch for that.
    from cluster.text.tokenizer import Tokenizer

    return Tokenizer(model).for_grammars()


@cached(LRUCache(REMEMBERED_VOCABULARIES), condition=Condition())
def _adapters_vocabulary(source: TokenSource) -> LLTokenizer:
    from cluster.text.tokenizer import Tokenizer

    with local_copy(source.location, list(source.files)) as folder:
        return Tokenizer(source.model).for_adapter(Path(folder)).for_grammars()
