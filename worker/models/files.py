"""A base model's files, in a folder or on the hub as `owner/name` or `owner/name@revision`."""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from lora.checkpoint.folder import CONFIG as ADAPTER_CONFIG
from lora.checkpoint.folder import TEXT_FILES
from lora.layout import text_name
from worker.models.hub import Snapshot

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = MODELOPT_CONFIG, "tekken.json", *TEXT_FILES  # those that a model may lack
SAMPLES, SAMPLE_BYTES = 1024, 4096  # of each file
THREADS = 8


def pinned(model: str) -> str:
    """A name that means the same files on every node and at any later time."""
    return model if Path(model).is_dir() else _snapshot(model).pinned_id


def locate(model: str) -> Path:
    """The model's folder. Of a hub model, all is fetched but the weights."""
    if not Path(model).is_dir():
        snapshot = _snapshot(model)
        for name in SMALL_FILES:
            snapshot.fetch(name)
        return snapshot.folder
    if Path(model, ADAPTER_CONFIG).is_file():  # transformers would apply it unasked
        raise ValueError(
            f"{model} holds an adapter; name the base model's own folder, and give the "
            "adapter with --lora-modules"
        )
    if not Path(model, CONFIG).is_file():
        raise FileNotFoundError(f"{model} has no {CONFIG}, so it is not a model folder")
    return Path(model)


def has_weights(model: str) -> bool:
    """Whether they can be read with no download."""
    return Path(model, SINGLE).is_file() or Path(model, INDEX).is_file()


def fetch_weights(model: str, prefixes: tuple[str, ...] = ("",)) -> list[Path]:
    """The files that hold such tensors, downloaded first if they are on the hub."""
    fetch = partial(_existing, model) if Path(model).is_dir() else _snapshot(model).fetch
    # As in transformers, a single file wins over an index that an earlier save left behind.
    if single := fetch(SINGLE):
        return [single]
    if not (index := fetch(INDEX)):
        raise FileNotFoundError(f"{model} has neither {SINGLE} nor {INDEX}")
    if not isinstance(files := read_json(index).get("weight_map"), dict):
        raise ValueError(f"{index} has no weight_map")
    names = sorted({name for key, name in files.items() if tensor_name(key).startswith(prefixes)})
    with ThreadPoolExecutor(THREADS) as threads:
        paths = dict(zip(names, threads.map(fetch, names), strict=True))
    if missing := [name for name, path in paths.items() if path is None]:
        raise FileNotFoundError(f"{model} has no {missing[0]}, which {INDEX} lists")
    return list(filter(None, paths.values()))


def tensor_name(key: str) -> str:
    """A stored tensor's name in the text model, even if that was saved with no head around it."""
    is_bare = key.startswith(("layers.", "embed_tokens.", "norm."))
    return f"model.{key}" if is_bare else text_name(key)


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return fields


def sampled_digest(model: str) -> str:
    """Tells apart two saves of a model's config and weights, by at most 4 MiB of each file.

    That sees a change to any large matrix. A hub model's commit stands for its files.
    """
    return _digest(model, [CONFIG], _sample)


def whole_digest(model: str) -> str:
    """The same by every byte, and with the tokenizer's files and the generation settings too."""
    return _digest(model, [CONFIG, *SMALL_FILES], _hash)


def _digest(model: str, names: list[str], digest_file: Callable[[Path], bytes]) -> str:
    if not Path(model).is_dir():
        return pinned(model)
    files = [*filter(None, (_existing(model, name) for name in names)), *fetch_weights(model)]
    with ThreadPoolExecutor(THREADS) as threads:
        return hashlib.sha256(b"".join(threads.map(digest_file, files))).hexdigest()


def _hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _sample(path: Path) -> bytes:
    size = path.stat().st_size
    digest, stride = hashlib.sha256(size.to_bytes(8)), max(SAMPLE_BYTES, size // SAMPLES)
    with path.open("rb") as file:
        for start in range(0, size, stride):
            digest.update(os.pread(file.fileno(), SAMPLE_BYTES, start))
    return digest.digest()


def _existing(folder: str, name: str) -> Path | None:
    return path if (path := Path(folder, name)).is_file() else None


def _snapshot(model: str) -> Snapshot:
    repository, _, revision = model.partition("@")
    if model.startswith(("/", ".")) or repository.count("/") > 1:
        raise FileNotFoundError(f"there is no model folder at {model}")
    try:
        return Snapshot(repository, revision or "main", CONFIG)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{model} is not a folder here, nor a model on the hub: {error}. An adapter goes in "
            "--lora-modules, and GGUF is not supported"
        ) from error
