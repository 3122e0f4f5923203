"""Reading slices of a base model's safetensors files."""

import hashlib
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora.layout import NOT_TEXT, LoraTargets
from worker.models.files import fetch_weights, tensor_name
from worker.models.spec import ModelSpec

SAMPLED_ROWS = 16
FLOAT_TYPES = "F64", "F32", "F16", "BF16"
# Other tasks' heads, and frequencies that transformers works out anew from the config.
UNUSED = re.compile(r"(score|v_head)\.|.*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def fingerprint(model: str, lora_targets: LoraTargets) -> str:
    """What tells a model from another, wherever it lies and however it is split into files.

    It hashes a sample of the embedding, the head and the last layer's matrices. State dirs record
    it, so it must never change.
    """
    modules = [module.name for own in lora_targets.projections for module in own.modules]
    last = max(int(name.split(".")[2]) for name in modules)
    prefixes = f"{lora_targets.embedding}.", f"{lora_targets.head}.", f"model.layers.{last}."
    digest = hashlib.sha256()
    for sample in Checkpoint(model, lora_targets, prefixes).samples(prefixes):
        digest.update(sample.bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


class _File:
    """A weights file that is held open, so that a new save under its name does not replace it."""

    def __init__(self, path: Path) -> None:
        self.name, self._descriptor = path.name, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def open(self) -> safe_open:
        """A fresh mapping, so that the pages which a read touches do not stay resident."""
        if self._current_version() != self._version:
            raise ValueError(f"the base model's {self.name} was overwritten; restart the server")
        try:
            return safe_open(f"/dev/fd/{self._descriptor}", "pt")
        except SafetensorError as error:
            raise ValueError(
                f"{self.name} is cut off, damaged or a Git LFS pointer: {error}"
            ) from error

    def _current_version(self) -> tuple[int, int]:
        stat = os.fstat(self._descriptor)
        return stat.st_size, stat.st_mtime_ns


class _Place(NamedTuple):
    file: _File
    key: str
    shape: tuple[int, ...]
    dtype: str
    within: tuple[int, int] | None = None  # in a stack of experts: which one, and its first row


class Checkpoint:
    """The `Weights` in a model's files. They are memory-mapped, so only slices are read."""

    def __init__(
        self, model: str, lora_targets: LoraTargets, prefixes: tuple[str, ...] = ("",)
    ) -> None:
        self._places: dict[str, _Place] = {}
        for file in map(_File, fetch_weights(model, prefixes)):
            with file.open() as opened:
                for key in opened.offset_keys():
                    stored = opened.get_slice(key)
                    shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
                    self._places[tensor_name(key)] = _Place(file, key, shape, dtype)
        tables = [f"{lora_targets.embedding}.weight", f"{lora_targets.head}.weight"]
        found = [self._places[name] for name in tables if name in self._places]
        if lora_targets.tied and found:  # a tied checkpoint may hold either tensor, or both
            self._places = dict.fromkeys(tables, found[0]) | self._places
        self._unstack(lora_targets)

    @classmethod
    def checked(cls, model: str, spec: ModelSpec) -> "Checkpoint":
        """All of a model's weights. Each stored tensor is used, inert, or raises `ValueError`."""
        checkpoint, shapes = cls(model, spec.lora_targets), spec.tensor_shapes
        for name, place in checkpoint._places.items():
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            is_cut_off = layer and int(layer[1]) >= len(spec.layers)  # transformers skips it too
            if not (name in shapes or is_cut_off or NOT_TEXT.match(name) or UNUSED.match(name)):
                raise ValueError(
                    f"the checkpoint holds {place.key}, which config.json gives no use"
                    + "; quantized weights are not supported" * ("scale" in name)
                )
        for name, shape in shapes.items():
            checkpoint._place(name, shape)
        return checkpoint

    def stored_name(self, name: str) -> str:
        return self._find(name).key

    def samples(self, prefixes: tuple[str, ...]) -> Iterator[Tensor]:
        """A few evenly spaced rows of each such matrix."""
        for name in sorted(self._places):
            file, key, shape, *_ = self._places[name]
            # Experts are left out, since they have two layouts.
            if name.startswith(prefixes) and ".experts." not in name and len(shape) == 2:
                with file.open() as opened:
                    stored = opened.get_slice(key)
                    rows = range(0, shape[0], -(-shape[0] // SAMPLED_ROWS))
                    yield from (stored[row : row + 1] for row in rows)

    def read(self, name: str, shape: tuple[int, ...], *ranges: range) -> Tensor:
        place, spans = self._place(name, shape), zip(ranges, shape, strict=False)
        index: list[int | slice] = [slice(min(r.start, n), min(r.stop, n)) for r, n in spans]
        if place.within:
            (expert, first), rows = place.within, ranges[0]
            index[:1] = expert, slice(first + rows.start, first + rows.stop)
        with place.file.open() as opened:
            part: Tensor = opened.get_slice(place.key)[tuple(index)]
            return part

    def _find(self, name: str) -> _Place:
        if name not in self._places:
            raise ValueError(f"the checkpoint has no tensor {name}")
        return self._places[name]

    def _place(self, name: str, shape: tuple[int, ...]) -> _Place:
        place = self._find(name)
        if place.dtype not in FLOAT_TYPES:
            raise ValueError(f"{place.key} is {place.dtype}; quantized weights are not supported")
        _check_shape(place, shape)
        return place

    def _unstack(self, lora_targets: LoraTargets) -> None:
        """Give each expert's module its part of a tensor that holds all the experts."""
        for projection in lora_targets.projections:
            if stack := self._places.pop(projection.stacked, None):
                inputs, groups = projection.input.width, projection.groups
                _check_shape(stack, (len(groups), sum(m.width for m in groups[0]), inputs))
                for expert, modules in enumerate(groups):
                    row = 0
                    for module in modules:
                        part = stack._replace(shape=(module.width, inputs), within=(expert, row))
                        self._places[f"{module.name}.weight"] = part
                        row += module.width


def _check_shape(place: _Place, shape: tuple[int, ...]) -> None:
    if place.shape != shape:
        raise ValueError(
            f"{place.key} has shape {list(place.shape)}; config.json implies {list(shape)}"
        )
