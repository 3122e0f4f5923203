"""A bounded suffix array over an adapter's earlier outputs, which says how a context continued.

Tokens are held as the characters of a `str`, so that slicing, comparing and searching run in C.
"""

import sys
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BOUNDARY = chr(sys.maxunicode)  # before and after each output; no vocabulary is this large
MAX_TOKENS = 1 << 14  # in one index. When it is full, the older half is dropped
CONTEXTS = 1, 2, 3, 4, 6, 8, 16  # the lengths of context that are looked up
SORTED_TOKENS = 48  # suffixes are sorted by this many tokens, which bounds a context and its draft


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Guess(NamedTuple):
    """A token that followed an earlier occurrence of the context."""

    token: int
    matched: int  # the length of that context
    share: float  # of its occurrences that the token followed, with one more that it did not


class SuffixIndex:
    def __init__(self) -> None:
        self._text = ""
        self._suffixes = array("i")  # positions in `_text`, sorted by the text that starts there

    def __len__(self) -> int:
        return len(self._text)

    def add(self, output: str) -> None:
        """Index one output, which must be shorter than half of `MAX_TOKENS`."""
        if len(self._text) + len(output) + 2 > MAX_TOKENS:
            cut = self._text.index(BOUNDARY, MAX_TOKENS // 2 - 2)
            self._suffixes = array("i", [at - cut for at in self._suffixes if at >= cut])
            self._text = self._text[cut:]
        start = len(self._text)
        self._text = text = self._text + BOUNDARY + output + BOUNDARY
        for position in range(start, len(text) - 1):
            insort(self._suffixes, position, key=lambda at: text[at : at + SORTED_TOKENS])

    def continuation(self, output: str) -> Iterator[Guess]:
        """Guess the tokens after an unfinished output, from its longest suffix that is indexed."""
        context, pattern, found = BOUNDARY + output[-CONTEXTS[-1] :], "", range(0)
        for length in CONTEXTS:
            if not (longer := self._find(context[-length:], range(len(self._suffixes)))):
                break
            pattern, found = context[-length:], longer
        while found and len(pattern) < SORTED_TOKENS:
            # The occurrences are sorted by their next token, so a majority includes the middle one.
            following = self._text[self._suffixes[found[len(found) // 2]] + len(pattern)]
            if following == BOUNDARY:
                return
            agreeing = self._find(pattern + following, found)
            yield Guess(ord(following), len(pattern), len(agreeing) / (len(found) + 1))
            pattern, found = pattern + following, agreeing

    def _find(self, pattern: str, within: range) -> range:
        """The part of `_suffixes` that starts with `pattern`."""
        text, length = self._text, len(pattern)

        def key(position: int) -> str:
            return text[position : position + length]

        first = bisect_left(self._suffixes, pattern, within.start, within.stop, key=key)
        return range(first, bisect_right(self._suffixes, pattern, first, within.stop, key=key))
