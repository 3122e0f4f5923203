"""Finding a base model, and reading slices of its safetensors files."""

import json
from pathlib import Path
from typing import Protocol

from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        """Part of a tensor that must have this shape. Ranges are cut short at its end."""


def locate(model: str) -> Path:
    """The folder of a local or hub model. Of a hub model, only `config.json` is fetched."""
    if Path(model).is_dir():
        if not Path(model, "config.json").is_file():
            raise FileNotFoundError(f"{model} has no config.json, so it is not a model folder")
        return Path(model)
    if model.startswith(("/", ".")):
        raise FileNotFoundError(f"there is no model folder at {model}")
    return Path(str(cached_file(model, "config.json"))).parent


def fetch_weights(model: str) -> list[str]:
    """The paths of a model's weight files, downloaded first if they are on the hub."""
    index = cached_file(model, INDEX, _raise_exceptions_for_missing_entries=False)
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {SINGLE}
    return cached_files(model, sorted(names)) or []


class Checkpoint:
    """Files are memory-mapped, so a rank reads only the slices that it asks for."""

    def __init__(self, model: str) -> None:
        self._paths = {}
        for path in fetch_weights(model):
            with safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.offset_keys(), path))

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}")
        with safe_open(self._paths[name], "pt") as file:
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != shape:
                raise ValueError(
                    f"{name} has shape {list(found)}; config.json implies {list(shape)}"
                )
            spans = zip(ranges, shape, strict=False)
            part: Tensor = stored[tuple(slice(min(r.start, n), min(r.stop, n)) for r, n in spans)]
            return part
