"""The tokenizer, chat templates and generation settings of a base model or of an adapter.

An adapter's folder may override any of them, for example to add tokens or a chat template.
"""

import copy
import re
import tempfile
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import AddedToken, AutoConfig, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from cluster.text import generation_config
from cluster.text.chat_template import check_template, render
from cluster.text.generation_config import GenerationConfig
from lora.checkpoint.folder import NAMED_TEMPLATES, text_files
from lora.checkpoint.refusal import RefusedError
from worker.models.files import locate, read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
REPLACEMENT = "\ufffd"  # what decoding gives for an incomplete or invalid UTF-8 character
# SentencePiece's byte-fallback tokens, such as <0xE2>, which encode characters that are not in the
# vocabulary.
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
LARGEST_GAP = 1 << 16  # how far an added token's id may lie beyond the tokenizer's last id
# Byte-level BPE writes each byte as a printable character. This is the reverse mapping.
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class NoTokenizerError(ValueError):
    """The model's folder has no tokenizer files."""


class Tokenizer:
    """A transformers tokenizer, with its chat templates, generation config and stop token ids."""

    def __init__(self, model: str, chat_template: str | None = None) -> None:
        """Load from a folder or a Hub id. `chat_template` replaces the model's templates.

        Raises `NoTokenizerError` if there are no tokenizer files, and `ValueError` if they are
        invalid.
        """
        self._folder = folder = Path(model) if Path(model).is_dir() else locate(model)
        self._set_hf_tokenizer(_load(folder), folder)
        # Text -> id of an adapter's tokens that the base tokenizer lacks or numbers differently.
        self.added: dict[str, int] = {}
        self.notices: tuple[str, ...] = ()  # warnings for the user about an adapter's files
        # A multimodal model's template may be only in its processor's file, which then wins.
        processors = (
            None
            if (folder / "chat_template.jinja").is_file()
            else _read(folder / "chat_template.json")
        )
        self._model_templates = _by_name(
            (processors or {}).get("chat_template") or self._hf.chat_template
        )
        self._templates = {"default": chat_template} if chat_template else self._model_templates
        self.generation, self.stop_tokens = GenerationConfig(), frozenset[int]()
        fields = _read(folder / generation_config.FILE) or _read(folder / "config.json")
        self._apply_generation_config((fields.get("text_config") or {}) | fields)

    def for_adapter(self, folder: Path) -> "Tokenizer":
        """A copy of this tokenizer with the overrides in an adapter's folder applied.

        Raises `RefusedError` if the adapter's tokenizer files cannot be used.
        """
        adapted = copy.copy(self)
        try:
            adapted._read_vocabulary(folder)
            adapted._read_templates(folder)
            adapted._apply_generation_config(_read(folder / generation_config.FILE))
        except Exception as error:  # any failure here is caused by the adapter's files
            raise RefusedError(f"its tokenizer files cannot be used: {error!s:.300}") from error
        if fields := sorted({*adapted.generation.unsupported} - {*self.generation.unsupported}):
            notice = f"its {generation_config.FILE} sets {', '.join(fields)}, which is ignored"
            adapted.notices = (notice,)
        return adapted

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize a prompt. Special tokens such as BOS may be added before it, but none after."""
        tokens = self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(tokens[: len(tokens) - self._appended * add_special_tokens])

    def encode_whole(
        self, text: str, add_special_tokens: bool, most: int | None, side: str
    ) -> list[int]:
        """Tokenize a text to pool, with any special tokens after it too, as in its training.

        Tokens past `most` are cut from that `side` of the text, and the special ones stay.
        """
        tokens = list(self._hf.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        if most is None or (excess := len(tokens) - most) <= 0:
            return tokens
        special = self._hf.num_special_tokens_to_add() * add_special_tokens
        after = self._appended * add_special_tokens
        start = special - after if side == "left" else most - after
        return (tokens[:start] + tokens[start + excess :])[:most]

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character offset in `text` at which each of `encode`'s tokens begins."""
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        spans = self._hf(text, return_offsets_mapping=True, **options)["offset_mapping"]
        spans = spans[: len(spans) - self._appended * add_special_tokens]
        # A token's span may exclude its leading space. The token then begins where the previous
        # span ended.
        return [
            min(start, end) for (start, _), (_, end) in zip(spans, [(0, 0), *spans], strict=False)
        ]

    def decode(self, tokens: list[int]) -> str:
        return str(self._hf.decode(tokens, clean_up_tokenization_spaces=False))

    def spellings(self, tokens: list[int]) -> list[str]:
        """The tokens' raw vocabulary strings, such as `Ġthe`, rather than their decoded text."""
        return list(self._hf.convert_ids_to_tokens(tokens))

    def token_for(self, marker: str) -> int | None:
        """The id of the added token whose text is `marker`, or `None` if there is none."""
        return self._added_token_ids.get(marker)

    @property
    def pads_with_eos(self) -> int | None:
        """The EOS token, if it is also the pad token."""
        pad, eos = (self._named_tokens.get(name) for name in ("pad_token", "eos_token"))
        return self.token_for(pad) if pad and pad == eos else None

    def for_grammars(self) -> LLTokenizer:
        """Build llguidance's form of this tokenizer. This is slow, so callers cache the result."""
        return from_tokenizer(self._hf, eos_token=min(self.stop_tokens, default=None))

    def is_equivalent(self, other: "Tokenizer") -> bool:
        """Whether both have the same added tokens, templates, generation config and stop tokens."""
        traits = attrgetter("added", "_templates", "generation", "stop_tokens")
        return bool(traits(self) == traits(other))

    def piece(self, token: int) -> str:
        """One token's text, including a leading space that some decoders drop at the start.

        To keep that space, the token is decoded after an anchor text, which is then removed.
        """
        if token not in self._pieces:
            anchor = self.decode(self._anchor)
            self._pieces[token] = self.decode([*self._anchor, token]).removeprefix(anchor)
        return self._pieces[token]

    def piece_bytes(self, token: int) -> bytes:
        """One token's UTF-8 bytes, which may be only part of a character."""
        if REPLACEMENT not in (piece := self.piece(token)):
            return piece.encode()
        spelling = self._hf.convert_ids_to_tokens(token)
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        is_byte_level = set(spelling) <= _BYTE_OF.keys()
        return bytes(map(_BYTE_OF.__getitem__, spelling)) if is_byte_level else piece.encode()

    def template(self, with_tools: bool) -> str:
        """The chat template, or "" if none. With tools, one named `tool_use` is preferred."""
        templates = self._templates
        return (with_tools and templates.get("tool_use")) or templates.get("default", "")

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Render the messages into prompt text, blocking while the template runs in the sandbox.

        Raises `ValueError` if there is no template, or if it rejects the conversation.
        """
        if not (template := self.template(with_tools=bool(variables.get("tools")))):
            raise ValueError(
                "the model has no chat template; start the server with --chat-template"
            )
        if getattr(self._hf, "sanitize_control_tokens", False):
            self._refuse_control_tokens(str([messages, variables]), template)
        return render(template, messages, self._named_tokens | variables)

    def _refuse_control_tokens(self, sent: str, template: str) -> None:
        """Raise `ValueError` if the request's text contains a control token.

        A tokenizer with `sanitize_control_tokens` would encode such a token in a message as plain
        text. Polyrank tokenizes the rendered prompt as a whole, so it cannot do the same.
        """
        for word, token in self._added_token_ids.items():
            if word.strip() and (token in self.special or word in template) and word in sent:
                raise ValueError(f"the tokenizer's sanitize_control_tokens forbids {word!r} here")

    def _set_hf_tokenizer(self, tokenizer: Any, folder: Path) -> None:
        """Use this transformers tokenizer, and recompute everything that is derived from it."""
        self._hf, self._appended = tokenizer, 0
        added, vocabulary = tokenizer.added_tokens_decoder.items(), tokenizer.get_vocab()
        self.special = frozenset(token for token, entry in added if entry.special)
        self._added_token_ids: dict[str, int] = {entry.content: token for token, entry in added}
        self._named_tokens: dict[str, Any] = dict(tokenizer.special_tokens_map)  # such as eos_token
        self._anchor = self.encode("a", add_special_tokens=False)
        # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
        if not self.decode([token for token in self._anchor if token not in self.special]):
            raise NoTokenizerError(f"{folder} has no tokenizer files")
        # Count the special tokens that the tokenizer appends, so that `encode` can drop them.
        # `add_eos_token` is meant for training examples; after a prompt, EOS would end the text.
        self._appended = self.encode("a", add_special_tokens=True)[::-1].index(self._anchor[-1])
        self._pieces: dict[int, str] = {}
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))  # in characters
        self.byte_tokens = frozenset(
            i for text, i in vocabulary.items() if BYTE_TOKEN.fullmatch(text)
        )

    def _read_vocabulary(self, folder: Path) -> None:
        """Apply an adapter's vocabulary files, added tokens and named special tokens."""
        known, settings = self._hf.get_vocab(), _read(folder / "tokenizer_config.json")
        if any((folder / name).is_file() for name in VOCABULARY_FILES):
            self._set_hf_tokenizer(self._load_beside_base(folder), folder)
        # As in transformers, this file takes precedence only in the older layout, which has no
        # `added_tokens_decoder`.
        legacy = _read(folder / "special_tokens_map.json")
        settings = legacy | settings if "added_tokens_decoder" in settings else settings | legacy
        named = {
            k: _text_of(v) for k, v in settings.items() if k.endswith("_token") and _text_of(v)
        }
        present = self._hf.get_vocab()
        listed = _listed_tokens(folder, settings, {*named.values()})
        if missing := {i: token for i, token in listed.items() if token.content not in present}:
            self._set_hf_tokenizer(_extended(self._hf, self.size, missing), folder)
            present = self._hf.get_vocab()
        self._named_tokens = self._named_tokens | named
        self.added = {text: token for text, token in present.items() if known.get(text) != token}
        self._apply_generation_config({"eos_token_id": present.get(named.get("eos_token"))})

    def _load_beside_base(self, folder: Path) -> Any:
        """Load an adapter's tokenizer, with the base model's tokenizer config if it has none."""
        files = {file.name: file for file in text_files(folder) if file.parent == folder}
        if "tokenizer_config.json" not in files:
            inherited = (self._folder / name for name in SETTINGS_FILES)
            files = {file.name: file for file in inherited if file.is_file()} | files
        with tempfile.TemporaryDirectory(prefix="polyrank-") as joined:
            for name, file in files.items():
                Path(joined, name).symlink_to(file.absolute())
            config = AutoConfig.from_pretrained(self._folder)  # selects the tokenizer class
            return _load(Path(joined), config=config)

    def _read_templates(self, folder: Path) -> None:
        """Apply an adapter's chat templates. `.jinja` files take precedence over JSON fields."""
        fields = _read(folder / "tokenizer_config.json") | _read(folder / "chat_template.json")
        files = [("default", folder / "chat_template.jinja")]
        files += [(n, folder / NAMED_TEMPLATES / f"{n}.jinja") for n in ("default", "tool_use")]
        found = {name: file.read_text("utf-8-sig") for name, file in files if file.is_file()}
        found = found or _by_name(fields.get("chat_template"))
        # Templates that are only copies of the base model's are ignored, so that --chat-template
        # still applies to this adapter.
        if not found.items() <= self._model_templates.items():
            for template in found.values():
                check_template(template)
            self._templates = {"default": self.template(with_tools=False)} | found

    def _apply_generation_config(self, fields: dict[str, Any]) -> None:
        """Merge `fields` into `generation`, and add their EOS tokens to `stop_tokens`."""
        self.generation = self.generation.updated(fields)
        eos = fields.get("eos_token_id")
        stops = [*(eos if isinstance(eos, list) else [eos]), self._hf.eos_token_id]
        self.stop_tokens |= {token for token in stops if isinstance(token, int) and token >= 0}


def _load(folder: Path, **options: Any) -> Any:
    try:
        # Without `mistral_format=False`, transformers picks another backend when mistral-common is
        # installed.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False, **options
        )
    except Exception as error:  # the tokenizers library raises plain `Exception`
        has_files = any((folder / name).is_file() for name in VOCABULARY_FILES)
        kind = ValueError if has_files else NoTokenizerError
        raise kind(f"the tokenizer cannot be read: {' '.join(str(error).split()):.300}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"the tokenizer_class {type(tokenizer).__name__} is not supported")
    return tokenizer


def _listed_tokens(
    folder: Path, settings: Mapping[str, Any], named: set[str]
) -> dict[int, AddedToken]:
    """The added tokens in `added_tokens.json` and in `added_tokens_decoder`, by id."""
    special = named | set(map(_text_of, settings.get("additional_special_tokens") or ()))
    listed = {
        token: AddedToken(text, special=text in special)
        for text, token in _read(folder / "added_tokens.json").items()
    }
    described = settings.get("added_tokens_decoder", {}).items()
    return listed | {int(token): AddedToken(**fields) for token, fields in described}


def _extended(tokenizer: Any, size: int, tokens: dict[int, AddedToken]) -> Any:
    """A copy of `tokenizer`, which has `size` tokens, with `tokens` added at their given ids."""
    if not size <= min(tokens) <= max(tokens) < size + LARGEST_GAP:
        token = min(tokens) if min(tokens) < size else max(tokens)
        raise ValueError(f"it adds {tokens[token].content!r} as token {token}, which is not free")
    tokenizer = copy.deepcopy(tokenizer)
    # `add_tokens` assigns consecutive ids, so fill gaps with placeholders. Gaps occur when the
    # embedding is padded beyond the tokenizer's size.
    ids = range(size, max(tokens) + 1)
    tokenizer.add_tokens([tokens.get(i, AddedToken(f"<|unused {i}|>", special=True)) for i in ids])
    return tokenizer


def _text_of(token: Any) -> str:
    """A token's text. Tokenizer files store a token as a string or as an object with `content`."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _by_name(templates: Any) -> dict[str, str]:
    """Normalize a `chat_template` value (a string, a list or a dict) to name -> template."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    if isinstance(templates, dict):
        return templates
    return {"default": templates} if templates else {}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
