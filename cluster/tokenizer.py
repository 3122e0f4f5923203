"""The base model's text side: its tokenizer, chat template and generation defaults."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.hub import cached_file

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
REPLACEMENT = "\ufffd"  # what a decoder gives for part of a character
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, model: str, chat_template: str | None = None) -> None:
        self._hf: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        # Given no files, transformers makes a tokenizer of special tokens alone.
        if not (anchor := self.encode("a", add_special_tokens=False)) or not self.decode(
            anchor, True
        ):
            raise ValueError(f"{model} has no tokenizer files")
        self._anchor = anchor
        self._template_override = chat_template
        self._pieces: dict[int, str] = {}

        generation = _read_config(model, "generation_config.json") or _read_config(
            model, "config.json"
        )
        self.defaults = {
            key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None
        }
        eos = generation.get("eos_token_id")
        stops = [*(eos if isinstance(eos, list) else [eos]), self._hf.eos_token_id]
        self.stop_tokens = frozenset(token for token in stops if token is not None)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._hf.get_vocab())

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.vocabulary))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        options = {
            "skip_special_tokens": skip_special_tokens,
            "clean_up_tokenization_spaces": False,
        }
        return str(self._hf.decode(tokens, **options))

    def piece(self, token: int) -> str:
        """One token's text, with the leading space that some decoders drop at the start."""
        if token not in self._pieces:
            anchor = self.decode(self._anchor, False)
            self._pieces[token] = self.decode([*self._anchor, token], False).removeprefix(anchor)
        return self._pieces[token]

    def piece_bytes(self, token: int) -> bytes:
        """One token's bytes, which may be part of a character."""
        if REPLACEMENT not in (piece := self.piece(token)):
            return piece.encode()
        spelling = self._hf.convert_ids_to_tokens(token)
        if byte_fallback := re.fullmatch("<0x(..)>", spelling):
            return bytes.fromhex(byte_fallback[1])
        return (
            bytes(map(_BYTE_OF.__getitem__, spelling))
            if set(spelling) <= set(_BYTE_OF)
            else piece.encode()
        )

    def render_chat(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """Raises `ValueError` if there is no template, or if it rejects the conversation."""
        if not (self._template_override or self._hf.chat_template):
            raise ValueError(
                "the model has no chat template; start the server with --chat-template"
            )
        try:
            return str(
                self._hf.apply_chat_template(
                    messages, chat_template=self._template_override, tokenize=False, **options
                )
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejected the request: {error}") from error

    def would_ignore(self, chat_template: Any) -> bool:
        """Whether an adapter that brings this template would silently get another."""
        if not chat_template or self._template_override:
            return False
        own = self._hf.chat_template or ""
        if isinstance(own, str) and isinstance(chat_template, str):
            return own.split() != chat_template.split()  # editors and git change line ends
        return isinstance(own, str)


def _read_config(model: str, name: str) -> dict[str, Any]:
    path = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}
