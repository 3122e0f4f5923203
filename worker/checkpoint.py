"""Finding a base model, and reading slices of its safetensors files."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files

from lora.layout import Surface, text_name

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SAMPLED_ROWS = 16


def locate(model: str) -> Path:
    """The folder of a local or hub model. Of a hub model, only `config.json` is fetched."""
    if Path(model).is_dir():
        if Path(model, "adapter_config.json").is_file():  # transformers would apply it unasked
            raise ValueError(
                f"{model} holds an adapter; name the base model's own folder, and give the "
                "adapter with --lora-modules"
            )
        if not Path(model, "config.json").is_file():
            raise FileNotFoundError(f"{model} has no config.json, so it is not a model folder")
        return Path(model)
    if model.startswith(("/", ".")):
        raise FileNotFoundError(f"there is no model folder at {model}")
    return Path(str(cached_file(model, "config.json"))).parent


def fetch_weights(model: str, prefixes: tuple[str, ...] = ("",)) -> list[str]:
    """The paths of the files that hold such tensors, downloaded first if they are on the hub."""
    # As in transformers, a single file wins over an index that an earlier save left behind.
    if single := cached_file(model, SINGLE, _raise_exceptions_for_missing_entries=False):
        return [single]
    if not (index := cached_file(model, INDEX, _raise_exceptions_for_missing_entries=False)):
        raise FileNotFoundError(f"{model} has neither {SINGLE} nor {INDEX}")
    files = json.loads(Path(index).read_bytes())["weight_map"]
    names = {name for key, name in files.items() if text_name(key).startswith(prefixes)}
    return cached_files(model, sorted(names)) or []


def fingerprint(model: str, surface: Surface) -> str:
    """What tells a model from another, wherever it lies and however it is split into files.

    It hashes a sample of the embedding, the head and the last layer's matrices. State dirs record
    it, so it must never change.
    """
    modules = [module.name for own in surface.projections for module in own.modules]
    last = max(int(name.split(".")[2]) for name in modules)
    prefixes = f"{surface.embedding}.", f"{surface.head}.", f"model.layers.{last}."
    digest = hashlib.sha256()
    for sample in Checkpoint(model, surface, prefixes).samples(prefixes):
        digest.update(sample.bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


class Checkpoint:
    """The `Weights` in a model's files. They are memory-mapped, so only slices are read."""

    def __init__(self, model: str, surface: Surface, prefixes: tuple[str, ...] = ("",)) -> None:
        self._places: dict[str, tuple[str, str]] = {}
        for path in fetch_weights(model, prefixes):
            with safe_open(path, "pt") as file:
                self._places |= {text_name(key): (path, key) for key in file.offset_keys()}
        tables = [f"{surface.embedding}.weight", f"{surface.head}.weight"]
        found = [self._places[name] for name in tables if name in self._places]
        if surface.tied and found:  # a tied checkpoint may hold either tensor, or both
            self._places = dict.fromkeys(tables, found[0]) | self._places

    def stored_name(self, name: str) -> str:
        if name not in self._places:
            raise ValueError(f"the checkpoint has no tensor {name}")
        return self._places[name][1]

    def samples(self, prefixes: tuple[str, ...]) -> Iterator[Tensor]:
        """A few evenly spaced rows of each such matrix."""
        for name, (path, key) in sorted(self._places.items()):
            if name.startswith(prefixes) and ".experts." not in name:  # theirs have two layouts
                with safe_open(path, "pt") as file:
                    stored = file.get_slice(key)
                    if len(shape := stored.get_shape()) == 2:
                        rows = range(0, shape[0], -(-shape[0] // SAMPLED_ROWS))
                        yield from (stored[row : row + 1] for row in rows)

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        key = self.stored_name(name)
        with safe_open(self._places[name][0], "pt") as file:
            stored = file.get_slice(key)
            if (found := tuple(stored.get_shape())) != shape:
                raise ValueError(
                    f"{name} has shape {list(found)}; config.json implies {list(shape)}"
                )
            spans = zip(ranges, shape, strict=False)
            part: Tensor = stored[tuple(slice(min(r.start, n), min(r.stop, n)) for r, n in spans)]
            return part
