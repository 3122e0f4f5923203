"""Reading a PEFT adapter folder."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lora.bind import LoadPlan, TensorInfo, bind
from lora.config import AdapterConfig
from lora.layout import Projection
from lora.refusal import RefusedError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


def adapter_files(folder: Path) -> list[Path]:
    """The files that define the adapter in a folder."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no adapter folder at {folder}")
    if not (folder / CONFIG).is_file():
        raise RefusedError(f"{folder} has no {CONFIG}")
    if (folder / WEIGHTS).is_file():
        return [folder / CONFIG, folder / WEIGHTS]
    if (folder / "adapter_model.bin").exists():
        raise RefusedError("adapter_model.bin is not supported; save the adapter as safetensors")
    raise RefusedError(f"{folder} has no {WEIGHTS}")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RefusedError(f"{path.name} is not valid JSON: {error}") from error


def read_plan(folder: Path, projections: Iterable[Projection]) -> LoadPlan:
    """Bind an adapter to a model from its config and its tensors' header alone."""
    config_file, weights_file = adapter_files(folder)
    return bind(projections, AdapterConfig.parse(read_json(config_file)), _header(weights_file))


def checked_digest(folder: Path) -> str:
    """The adapter's identity, given once every value has been found finite."""
    with safe_open(folder / WEIGHTS, "pt") as weights:
        broken = [
            key for key in weights.offset_keys() if not weights.get_tensor(key).isfinite().all()
        ]
    if broken:
        raise RefusedError(*(f"{key} holds NaN or infinite values" for key in broken))
    digest = hashlib.sha256()
    for path in adapter_files(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _header(path: Path) -> dict[str, TensorInfo]:
    try:
        with safe_open(path, "pt") as weights:
            slices = {key: weights.get_slice(key) for key in weights.offset_keys()}
            return {
                key: TensorInfo(tuple(s.get_shape()), s.get_dtype()) for key, s in slices.items()
            }
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise RefusedError(f"{WEIGHTS} is a Git LFS pointer; run `git lfs pull`") from error
        raise RefusedError(f"{WEIGHTS} is cut off or damaged: {error}") from error
