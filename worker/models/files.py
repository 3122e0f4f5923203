"""Locates, downloads and hashes a base model's files.

A `model` argument is a local folder, or a hub id: `owner/name` or `owner/name@revision`.
"""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from lora.checkpoint.folder import CONFIG as ADAPTER_CONFIG
from lora.checkpoint.folder import MODULES, POOLING_CONFIG, TEXT_FILES
from lora.layout import text_name
from worker.models.hub import Snapshot

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
# All of these are optional.
SMALL_FILES = MODELOPT_CONFIG, "tekken.json", MODULES, POOLING_CONFIG, *PROCESSOR_FILES, *TEXT_FILES
SAMPLES, SAMPLE_BYTES = 1024, 4096  # blocks that `sampled_digest` reads from each file; their size
THREADS = 8


def pinned(model: str) -> str:
    """Pin a hub id to a commit, so that it always means the same files. A folder is unchanged."""
    return model if Path(model).is_dir() else _snapshot(model).pinned_id


def locate(model: str) -> Path:
    """The model's local folder. For a hub model, this downloads the small files but no weights.

    Raises `OSError` if the model cannot be found, and `ValueError` for an adapter's folder.
    """
    if not Path(model).is_dir():
        snapshot = _snapshot(model)
        with ThreadPoolExecutor(THREADS) as threads:  # a mirror is asked anew for each absent file
            list(threads.map(snapshot.fetch, SMALL_FILES))
        return snapshot.folder
    if Path(model, ADAPTER_CONFIG).is_file():  # transformers would silently apply the adapter
        raise ValueError(
            f"{model} holds an adapter; name the base model's own folder, and give the "
            "adapter with --lora-modules"
        )
    if not Path(model, CONFIG).is_file():
        raise FileNotFoundError(f"{model} has no {CONFIG}, so it is not a model folder")
    return Path(model)


def has_weights(model: str) -> bool:
    """Whether `model` is a local folder with weights, which can be read without a download."""
    return Path(model, SINGLE).is_file() or Path(model, INDEX).is_file()


def fetch_weights(model: str, prefixes: tuple[str, ...] = ("",)) -> list[Path]:
    """Local paths of the files with tensors whose names start with one of `prefixes`.

    A hub model's files are downloaded first. Raises `FileNotFoundError` if one is missing.
    """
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
    """Convert a checkpoint key to the tensor's name in the family's `ForCausalLM` class.

    The checkpoint may come from a multimodal class, or from a base class with no LM head.
    """
    is_bare = key.startswith(("layers.", "embed_tokens.", "norm."))
    return f"model.{key}" if is_bare else text_name(key)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. Raises `ValueError` if the file contains anything else."""
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return fields


def sampled_digest(model: str) -> str:
    """A quick hash of a model's config and weights, from about 4 MiB of each file.

    The samples are evenly spaced, so they detect a change to any large matrix. For a hub model this
    returns the pinned id, whose commit identifies the files.
    """
    return _digest(model, [CONFIG], _sample)


def whole_digest(model: str) -> str:
    """Like `sampled_digest`, but of every byte, and of the tokenizer and generation files too."""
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
