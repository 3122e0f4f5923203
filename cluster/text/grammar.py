"""Structured output with llguidance: the grammar in a request, and the matcher that rank 0 runs.

`Grammar` and `LlguidanceMatcher` implement `Constraint` and `GrammarMatcher` of `worker.messages`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Condition

from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLTokenizer

from cluster.state.storage import local_copy
from cluster.text.grammar_check import LIMITS

CACHED_VOCABULARIES = 8
CACHED_GRAMMARS = 32


@dataclass(frozen=True)
class TokenSource:
    """Says which tokenizer a grammar is compiled for.

    With an empty `digest`, it is that of the base model `model`. Otherwise it is that adapter's,
    whose tokenizer `files` are stored at `location` in the state dir.
    """

    model: str
    digest: str = ""
    location: str = field(default="", compare=False)
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's Lark syntax. It is pickled with the request and sent to rank 0."""

    lark: str
    source: TokenSource

    def matcher(self, stop_tokens: frozenset[int]) -> "LlguidanceMatcher":
        return LlguidanceMatcher(self, stop_tokens)


class LlguidanceMatcher:
    """Tracks one sequence's position in its grammar, and computes the masks of allowed tokens."""

    def __init__(self, grammar: Grammar, stop_tokens: frozenset[int]) -> None:
        self._grammar, self._stop_tokens = grammar, stop_tokens
        # Created by the first `advance`, which runs on a mask thread, so that compiling does not
        # block the step loop.
        self._matcher: LLMatcher | None = None
        self._tokenizer_eos: list[int] = []
        self._mask = b""  # the last result of `advance`

    def advance(self, tokens: Sequence[int]) -> bytes:
        """Consume new output tokens, and return the bitmask of the tokens allowed next.

        Token `t` is bit `t % 8` of byte `t // 8`. Raises `ValueError` if llguidance fails, or if
        the grammar allows no token.
        """
        if self._matcher is None:
            fresh, self._tokenizer_eos = _compiled(self._grammar)
            self._matcher = fresh.deep_copy()
        self._matcher.consume_tokens(list(tokens))
        self._mask = self._allowed(self._matcher)
        return self._mask

    def look_ahead(self, draft: Sequence[int]) -> list[bytes]:
        assert self._matcher is not None
        ahead, masks = self._matcher.deep_copy(), [self._mask]
        with suppress(ValueError):  # `advance` raises it too, if the output gets that far
            for token in draft:
                if not int.from_bytes(masks[-1][token // 8 : token // 8 + 1]) >> token % 8 & 1:
                    break
                ahead.consume_token(token)
                masks.append(self._allowed(ahead))
        return masks[1:]

    def _allowed(self, matcher: LLMatcher) -> bytes:
        allowed = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            raise ValueError(matcher.get_error().partition("\n")[0])
        # The llguidance tokenizer is shared by requests, but stop tokens differ by request. So
        # clear its EOS tokens, and allow this request's stop tokens where the grammar may end.
        for token in self._tokenizer_eos:
            allowed[token // 8] &= ~(1 << token % 8)
        for token in self._stop_tokens if matcher.is_accepting() else ():
            allowed += bytes(max(0, token // 8 + 1 - len(allowed)))
            allowed[token // 8] |= 1 << token % 8
        if allowed.count(0) == len(allowed):
            raise ValueError("it allows no token here")
        return bytes(allowed)


@cached(LRUCache(CACHED_GRAMMARS), condition=Condition())
def _compiled(grammar: Grammar) -> tuple[LLMatcher, list[int]]:
    """A cached matcher in its start state, which callers must copy, and its EOS token ids."""
    source = grammar.source
    vocabulary = _adapter_vocabulary(source) if source.digest else base_vocabulary(source.model)
    return LLMatcher(vocabulary, grammar.lark, log_level=0, limits=LIMITS), vocabulary.eos_tokens


@cached({}, condition=Condition())
def base_vocabulary(model: str) -> LLTokenizer:
    """The base model's tokenizer in llguidance's form, cached. Raises `ValueError`.

    Building it holds the GIL for a long time, so rank 0 calls this at start-up, before any step
    runs.
    """
    # Imported late: the replica process imports this module only to forward grammars, and must not
    # load torch for that.
    from cluster.text.tokenizer import Tokenizer

    return Tokenizer(model).for_grammars()


@cached(LRUCache(CACHED_VOCABULARIES), condition=Condition())
def _adapter_vocabulary(source: TokenSource) -> LLTokenizer:
    from cluster.text.tokenizer import Tokenizer

    with local_copy(source.location, list(source.files)) as folder:
        return Tokenizer(source.model).for_adapter(Path(folder)).for_grammars()
