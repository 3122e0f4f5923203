"""A model's or an adapter's text side: its tokenizer, chat template and generation defaults."""

import copy
import json
import re
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from jinja2 import Environment
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from pydantic import BaseModel, Field, ValidationError
from transformers import AutoConfig, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.hub import cached_file

from lora.refusal import RefusedError

GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # transformers' own extension
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
REPLACEMENT = "\ufffd"  # what a decoder gives for part of a character
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class NoTokenizerError(ValueError):
    pass


class Defaults(BaseModel):
    """The sampling fields that `generation_config.json` may preset, and a request override."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


def check_template(template: str) -> None:
    Environment(extensions=["jinja2.ext.loopcontrols"]).parse(GENERATION_TAG.sub("", template))


class Tokenizer:
    def __init__(self, model: str, chat_template: str | None = None) -> None:
        self._model = model
        self._load(model)
        self.added: dict[str, int] = {}  # an adapter's tokens that the base model's tokenizer lacks
        self._own_template = _default_template(self._hf.chat_template)
        self._template = chat_template or self._own_template
        named = self._hf.chat_template if isinstance(self._hf.chat_template, dict) else {}
        self._tool_template: str | None = None if chat_template else named.get("tool_use")
        generation = _read_config(model, "generation_config.json") or _read_config(
            model, "config.json"
        )
        self.defaults: dict[str, Any] = {}
        self.stop_tokens: frozenset[int] = frozenset()
        self._adopt(generation.get("text_config", {}) | generation)

    def for_adapter(self, folder: Path) -> "Tokenizer":
        """This tokenizer, with whatever the adapter's own files change."""
        own = copy.copy(self)
        try:
            if any((folder / name).is_file() for name in VOCABULARY_FILES):
                config = AutoConfig.from_pretrained(self._model)  # for the tokenizer's class
                own._load(str(folder), config=config)
            known = self._hf.get_vocab()
            own.added = {text: i for text, i in own._hf.get_vocab().items() if known.get(text) != i}
            listed = _read_config(str(folder), "added_tokens.json")
            if missing := [text for text in listed if text not in known and text not in own.added]:
                raise ValueError(
                    f"added_tokens.json lists {missing[0]!r}, but no tokenizer.json has it"
                )
            template = _read_template(folder)
            # A copy of the model's template is not its own, so --chat-template still wins.
            if template and template != self._own_template:
                own._template, own._tool_template = template, None
                check_template(template)
            eos = _read_config(str(folder), "tokenizer_config.json").get("eos_token")
            own._adopt(
                {"eos_token_id": known.get(eos["content"] if isinstance(eos, dict) else eos)}
            )
            own._adopt(_read_config(str(folder), "generation_config.json"))
        except Exception as error:  # whatever is wrong in these files, the cause is theirs
            raise RefusedError(f"its tokenizer files cannot be used: {error!s:.300}") from error
        return own

    def _load(self, source: str, **options: Any) -> None:
        try:
            self._hf: Any = AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, **options
            )
        except Exception as error:  # the tokenizers library raises the bare class
            has_files = any(_find(source, name) for name in VOCABULARY_FILES)
            kind = ValueError if has_files else NoTokenizerError
            raise kind(f"the tokenizer cannot be read: {error!s:.300}") from error
        added = self._hf.added_tokens_decoder.items()
        self._special = frozenset(token for token, own in added if own.special)
        self._whole_words: dict[str, int] = {own.content: token for token, own in added}
        self._anchor = self.encode("a", add_special_tokens=False)
        # Given no files, transformers makes a tokenizer of special tokens alone.
        if not self.decode(self._anchor, True):
            raise NoTokenizerError(f"{source} has no tokenizer files")
        self._pieces: dict[int, str] = {}
        self.longest_token = max(map(len, self._hf.get_vocab()))  # in characters

    def _adopt(self, generation: dict[str, Any]) -> None:
        try:
            presets = Defaults.model_validate(generation)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(
                f"generation_config.json: {problem['loc'][0]}: {problem['msg']}"
            ) from error
        self.defaults = self.defaults | presets.model_dump(exclude_none=True)
        eos = generation.get("eos_token_id")
        stops = [*(eos if isinstance(eos, list) else [eos]), self._hf.eos_token_id]
        self.stop_tokens |= {token for token in stops if isinstance(token, int) and token >= 0}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(
        self, tokens: list[int], skip_special_tokens: bool, but_for: Collection[int] = ()
    ) -> str:
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self._special or token in but_for]
        return str(self._hf.decode(tokens, clean_up_tokenization_spaces=False))

    def spellings(self, tokens: list[int]) -> list[str]:
        """As the vocabulary has them."""
        return list(self._hf.convert_ids_to_tokens(tokens))

    def token_for(self, marker: str) -> int | None:
        return self._whole_words.get(marker)

    def for_grammars(self) -> LLTokenizer:
        return from_tokenizer(self._hf, eos_token=min(self.stop_tokens, default=None))

    def acts_like(self, other: "Tokenizer") -> bool:
        traits = attrgetter("added", "_template", "defaults", "stop_tokens")
        return bool(traits(self) == traits(other))

    def template(self, with_tools: bool) -> str:
        return (with_tools and self._tool_template) or self._template or ""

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

    def render_chat(
        self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = (), **options: Any
    ) -> str:
        """Raises `ValueError` if there is no template, or if it rejects the conversation."""
        if not (template := self.template(with_tools=bool(tools))):
            raise ValueError(
                "the model has no chat template; start the server with --chat-template"
            )
        try:
            return str(
                self._hf.apply_chat_template(
                    messages, tools or None, chat_template=template, tokenize=False, **options
                )
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template rejected the request: {error}") from error


def _read_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    fields = _read_config(str(folder), "tokenizer_config.json") | _read_config(
        str(folder), "chat_template.json"
    )
    return _default_template(fields.get("chat_template"))


def _default_template(templates: Any) -> str | None:
    """A tokenizer has one template, or several by name."""
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    template: str | None = templates.get("default") if isinstance(templates, dict) else templates
    return template


def _find(model: str, name: str) -> str | None:
    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)


def _read_config(model: str, name: str) -> dict[str, Any]:
    path = _find(model, name)
    return json.loads(Path(path).read_bytes()) if path else {}
