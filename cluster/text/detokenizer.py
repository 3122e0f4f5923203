"""Incremental detokenization and stop strings, for both streamed and non-streamed responses.

This code runs on the event loop, so the work per token does not grow with the sequence's length.
"""

import codecs
from collections.abc import Sequence
from itertools import compress

from cluster.text.tokenizer import REPLACEMENT, Tokenizer

LONGEST_CHARACTER = 4  # a UTF-8 character has at most 4 bytes, so it spans at most 4 tokens
LOOK_BACK = 1024  # how many of the prompt's last tokens are searched for visible text


class Detokenizer:
    """Decodes one sequence token by token, from each token's bytes.

    The concatenated output equals what the tokenizer would decode from all the tokens at once.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special_tokens: bool,
        markers: Sequence[str] = (),
        echoed: bool = False,
    ) -> None:
        """Start decoding a text that continues `prompt`. Pass an empty prompt for a new text.

        `markers` are tokens, such as tool-call tags, that are kept despite `skip_special_tokens`.
        `echoed` means that the response already has the decoded prompt, with its special tokens,
        but without an incomplete character at its end.
        """
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        kept = {tokenizer.token_for(marker) for marker in markers}
        self._hidden = tokenizer.special - kept if skip_special_tokens else frozenset()
        self._run_is_invalid = False
        for token in prompt[-LONGEST_CHARACTER:]:
            self._utf8.decode(b"" if self.hides(token) else tokenizer.piece_bytes(token))
        self._at_start = not prompt or (not echoed and self._hidden.issuperset(prompt[-LOOK_BACK:]))
        # If the prompt ends inside a character, its decoded text already ends with U+FFFD for that
        # character, and the output must not repeat it.
        self._prompt_ends_mid_character = bool(self._pending) and not echoed
        self._in_byte_run = bool(prompt) and prompt[-1] in tokenizer.byte_tokens
        self.length = 0  # characters returned so far
        self.offset = 0  # character offset at which the latest token's text begins

    def hides(self, token: int) -> bool:
        """Whether the token is a special token that is left out of the text."""
        return token in self._hidden

    def push(self, token: int) -> str:
        """Add a token and return the new text. An incomplete character's bytes are held back."""
        data = b"" if self.hides(token) else self._tokenizer.piece_bytes(token)
        if data and self._at_start:  # some decoders drop a leading space at the start of a text
            self._at_start = False
            alone, piece = self._tokenizer.decode([token]), self._tokenizer.piece(token)
            data = data[len(piece) - len(alone) :] if piece.endswith(alone) else data
        is_byte = token in self._tokenizer.byte_tokens
        # Flush pending bytes unless this token can continue them: it is another byte token in a run
        # of those, or it starts with a UTF-8 continuation byte.
        continues = not data or (is_byte if self._in_byte_run else data[0] & 0xC0 == 0x80)
        before = "" if continues else self.flush()
        self.offset = self.length
        self._in_byte_run = is_byte if data else self._in_byte_run
        text = self._decode_byte(data) if is_byte else self._utf8.decode(data)
        return before + self._emit(text)

    def flush(self) -> str:
        """Return U+FFFD for an incomplete character that is held back, and discard its bytes."""
        pending, self._run_is_invalid = self._pending, False
        self._utf8.reset()
        return self._emit(REPLACEMENT * (len(pending) if self._in_byte_run else bool(pending)))

    @property
    def _pending(self) -> bytes:
        return self._utf8.getstate()[0]

    def _decode_byte(self, byte: bytes) -> str:
        """Decode one SentencePiece byte-fallback token.

        After an invalid byte, every later byte in the same run of byte tokens becomes U+FFFD.
        """
        if self._run_is_invalid:
            return REPLACEMENT
        sent = self._pending + byte
        text = self._utf8.decode(byte)
        if not sent.startswith(text.encode()):
            self._utf8.reset()
            self._run_is_invalid, text = True, REPLACEMENT * len(sent)
        return text

    def _emit(self, text: str) -> str:
        """Add `text` to `length` and return it, without a U+FFFD that belongs to the prompt."""
        if text and self._prompt_ends_mid_character:
            self._prompt_ends_mid_character, text = False, text.removeprefix(REPLACEMENT)
        self.length += len(text)
        return text


class StopString:
    """One stop string, prepared for Knuth-Morris-Pratt matching."""

    def __init__(self, text: str) -> None:
        self.text, self._fallbacks = text, [0, 0]
        for letter in text[1:]:
            self._fallbacks.append(self.advance(self._fallbacks[-1], letter))

    def advance(self, matched: int, letter: str) -> int:
        """Advance the match by one character.

        `matched` is the length of the longest prefix of the stop string that ends the text so far.
        Returns that length after `letter` is appended.
        """
        while matched and (matched == len(self.text) or self.text[matched] != letter):
            matched = self._fallbacks[matched]
        return matched + (self.text[matched] == letter)


class StopFilter:
    """Passes text through up to the first stop string, holding back text that may begin one.

    `matched` is the stop string that was found, if any. With `keep_stop`, the output includes it.
    """

    def __init__(self, stops: Sequence[StopString], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._progress = [0] * len(stops)
        # The held-back text, and a `shown` flag for each of its characters.
        self._held, self._shown = "", b""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True, shown: bool = True) -> str:
        """Add text, and return the text that can now be sent.

        If `may_stop` is false, as before `min_tokens`, a stop string that this text completes is
        ignored. If `shown` is false, as for a skipped special token, the text can match but is not
        returned.
        """
        start = len(self._held)
        self._held, self._shown = self._held + text, self._shown + bytes([shown]) * len(text)
        hits = []
        for index, stop in enumerate(self._stops):
            matched = self._progress[index]
            may_match = matched or stop.text[0] in text
            for end, letter in enumerate(text if may_match else "", start + 1):
                if (matched := stop.advance(matched, letter)) == len(stop.text) and may_stop:
                    hits.append((end, end - matched, stop.text))
                    break
            self._progress[index] = matched
        if not hits:
            return self._release(len(self._held) - max(self._progress, default=0))
        _, start, self.matched = min(hits)  # the stop string that ends first wins
        before, self._held = self._release(start), ""
        return before + self.matched * self._keep_stop

    def flush(self) -> str:
        """Return the held-back text, at the end of the sequence."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        released = "".join(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return released
