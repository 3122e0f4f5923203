"""Reading a PEFT adapter folder."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lora.bind import bind
from lora.config import AdapterConfig
from lora.layout import Surface
from lora.plan import LoadPlan
from lora.refusal import RefusedError
from lora.tensors import Tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
TEXT_FILES = (
    "added_tokens.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
    "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json",
)  # fmt: skip


def adapter_files(folder: Path) -> list[Path]:
    """The files that define the adapter in a folder: its config, its weights, and any tokenizer."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no adapter folder at {folder}")
    if not (folder / CONFIG).is_file():
        inside = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
        hint = f"; name one of the folders in it, such as {inside[-1]}" if inside else ""
        raise RefusedError(f"{folder} has no {CONFIG}{hint}")
    weights = [path for path in (folder / WEIGHTS, folder / PICKLED_WEIGHTS) if path.is_file()]
    if not weights:
        raise RefusedError(f"{folder} has no {WEIGHTS}")
    text = [folder / name for name in TEXT_FILES if (folder / name).is_file()]
    return [folder / CONFIG, weights[0], *text]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{path.name} is not valid JSON: {error}") from error


def open_tensors(folder: Path) -> Tensors:
    return Tensors(adapter_files(folder)[1])


def read_plan(folder: Path, surface: Surface, copies: Collection[str] | None = None) -> LoadPlan:
    """Bind an adapter to a model from its config and its tensors' header alone."""
    config = AdapterConfig.parse(read_json(adapter_files(folder)[0]))
    return bind(surface, config, open_tensors(folder).header, copies)


def checked_digest(folder: Path) -> str:
    """The adapter's identity, given once every value has been found finite."""
    tensors = open_tensors(folder)
    if broken := [key for key in tensors.header if not tensors.read(key).isfinite().all()]:
        raise RefusedError(*(f"{key} holds NaN or infinite values" for key in broken))
    digest = hashlib.sha256()
    for path in adapter_files(folder):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
