"""Tokens to text, a little at a time. Whole and streamed answers both come through here.

This runs on the event loop, so the work for one token is bounded, whatever came before it.
"""

import codecs
from collections.abc import Sequence
from itertools import compress

from cluster.text.tokenizer import REPLACEMENT, Tokenizer

LONGEST_CHARACTER = 4  # bytes, and so tokens
LOOK_BACK = 1024  # tokens of a prompt in which its text is looked for


class Detokenizer:
    """Gives what the tokenizer would decode from all the tokens at once, from each one's bytes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        markers: Sequence[str] = (),
        echoed: bool = False,
    ) -> None:
        """The text goes on from `prompt`'s. `markers` are kept even if they are special tokens.

        An `echoed` prompt was given with its special tokens, and without a character that it cuts.
        """
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        kept = {tokenizer.token_for(marker) for marker in markers}
        self._hidden = tokenizer.special - kept if skip_special_tokens else frozenset()
        self._is_spoilt = False
        for token in prompt[-LONGEST_CHARACTER:]:
            self._utf8.decode(b"" if self.hides(token) else tokenizer.piece_bytes(token))
        self._at_start = not prompt or (not echoed and self._hidden.issuperset(prompt[-LOOK_BACK:]))
        # The prompt's own text ends with a replacement for the character that it cuts.
        self._is_inherited = bool(self._pending) and not echoed
        self._in_byte_run = bool(prompt) and prompt[-1] in tokenizer.byte_tokens
        self.length = 0  # of the text so far
        self.offset = 0  # at which the last token begins

    def hides(self, token: int) -> bool:
        return token in self._hidden

    def push(self, token: int) -> str:
        """The text that this token completes. Part of a character waits for the rest."""
        data = b"" if self.hides(token) else self._tokenizer.piece_bytes(token)
        if data and self._at_start:  # where some decoders drop a space
            self._at_start = False
            alone, piece = self._tokenizer.decode([token]), self._tokenizer.piece(token)
            data = data[len(piece) - len(alone) :] if piece.endswith(alone) else data
        is_byte = token in self._tokenizer.byte_tokens
        goes_on = not data or (is_byte if self._in_byte_run else data[0] & 0xC0 == 0x80)
        before = "" if goes_on else self.flush()
        self.offset = self.length
        self._in_byte_run = is_byte if data else self._in_byte_run
        text = self._decode_byte(data) if is_byte else self._utf8.decode(data)
        return before + self._count(text)

    def flush(self) -> str:
        """Give up on a character that is not complete."""
        pending, self._is_spoilt = self._pending, False
        self._utf8.reset()
        return self._count(REPLACEMENT * (len(pending) if self._in_byte_run else bool(pending)))

    @property
    def _pending(self) -> bytes:
        return self._utf8.getstate()[0]

    def _decode_byte(self, byte: bytes) -> str:
        """In a run of SentencePiece's byte tokens, one bad byte spoils each that follows."""
        if self._is_spoilt:
            return REPLACEMENT
        sent = self._pending + byte
        text = self._utf8.decode(byte)
        if not sent.startswith(text.encode()):
            self._utf8.reset()
            self._is_spoilt, text = True, REPLACEMENT * len(sent)
        return text

    def _count(self, text: str) -> str:
        if text and self._is_inherited:
            self._is_inherited, text = False, text.removeprefix(REPLACEMENT)
        self.length += len(text)
        return text


class StopString:
    """One stop string, prepared for Knuth-Morris-Pratt matching."""

    def __init__(self, text: str) -> None:
        self.text, self._fallbacks = text, [0, 0]
        for letter in text[1:]:
            self._fallbacks.append(self.after(self._fallbacks[-1], letter))

    def after(self, matched: int, letter: str) -> int:
        """How much of it ends a text that ended with `matched` letters of it, after one more."""
        while matched and (matched == len(self.text) or self.text[matched] != letter):
            matched = self._fallbacks[matched]
        return matched + (self.text[matched] == letter)


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may begin one."""

    def __init__(self, stops: Sequence[StopString], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._progress = [0] * len(stops)
        self._held, self._shown = "", b""  # with a flag for each letter
        self.matched: str | None = None

    def push(self, text: str, armed: bool = True, shown: bool = True) -> str:
        """Unless `armed`, a stop string that this text completes does not count.

        Text that is not `shown`, such as a special token's, can match but is not passed on.
        """
        start = len(self._held)
        self._held, self._shown = self._held + text, self._shown + bytes([shown]) * len(text)
        hits = []
        for index, stop in enumerate(self._stops):
            matched = self._progress[index]
            may_match = matched or stop.text[0] in text
            for end, letter in enumerate(text if may_match else "", start + 1):
                if (matched := stop.after(matched, letter)) == len(stop.text) and armed:
                    hits.append((end, end - matched, stop.text))
                    break
            self._progress[index] = matched
        if not hits:
            return self._release(len(self._held) - max(self._progress, default=0))
        _, start, self.matched = min(hits)  # the first to be complete
        before, self._held = self._release(start), ""
        return before + self.matched * self._keep_stop

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        released = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return released
