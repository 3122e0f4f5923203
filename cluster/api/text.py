"""Tokens to text, a little at a time. Whole and streamed answers both come through here."""

from collections.abc import Sequence
from itertools import takewhile

from cluster.tokenizer import REPLACEMENT, Tokenizer

CONTEXT = 6  # tokens of the prompt, enough to decode the first output token in its place


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after the ones before it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        markers: Sequence[str] = (),
    ) -> None:
        """`markers` are kept even if they are special tokens."""
        self._tokenizer, self._skip = tokenizer, skip_special_tokens
        self._kept = {token for m in markers if (token := tokenizer.token_for(m)) is not None}
        self._before, self._unread = list(prompt[-CONTEXT:]), list[int]()
        # Context that starts inside a character would spoil the bytes that follow it.
        while self._before and tokenizer.decode(self._before, False).startswith(REPLACEMENT):
            del self._before[0]
        self.length = 0  # of the text so far

    def push(self, token: int) -> str:
        """The text that this token completes. Part of a character waits for the rest."""
        self._unread.append(token)
        text = self._new_text()
        return "" if text.endswith(REPLACEMENT) else self._advance(text)

    def flush(self) -> str:
        return self._advance(self._new_text())

    def _new_text(self) -> str:
        before = self._tokenizer.decode(self._before, self._skip, self._kept)
        after = self._tokenizer.decode(self._before + self._unread, self._skip, self._kept)
        shared = takewhile(bool, map(str.__eq__, before, after))  # a cut character may be mended
        return after[sum(shared) :]

    def _advance(self, text: str) -> str:
        # A token with no text is too little context: the next would lose its leading space.
        self._before = self._unread if text else self._before[:CONTEXT] + self._unread
        self._unread = []
        self.length += len(text)
        return text


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, armed: bool = True) -> str:
        """Unless `armed`, a stop string that this text completes does not count."""
        seen, text = len(self._held), self._held + text
        hits = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if armed and (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if hits:
            end, start, self.matched = min(hits)  # the first to be complete
            self._held = ""
            return text[: end if self._keep_stop else start]
        safe = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_start(text: str, marker: str) -> int:
    """Where a marker may be beginning at the end of a text, or else that end."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
