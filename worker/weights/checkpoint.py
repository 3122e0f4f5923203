"""Reads slices of a base model's tensors from its safetensors files."""

import hashlib
import math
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
# A mapping keeps in memory all that was read through it, and making one parses the file's header.
# So files are mapped anew once this many values have been read.
REMAP_VALUES = 1 << 26
FLOAT_TYPES = "F64", "F32", "F16", "BF16"
# Tensors that are safe to ignore: heads for other tasks, and RoPE tables that transformers
# recomputes from the config.
UNUSED = re.compile(r"(score|v_head)\.|.*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def fingerprint(model: str, lora_targets: LoraTargets) -> str:
    """A hash that identifies a base model, whatever its path and however it is split into files.

    It covers a sample of rows from the embedding, the head and the last layer's matrices. State
    dirs store the value, so the way it is computed must never change.
    """
    modules = [module.name for p in lora_targets.projections for module in p.modules]
    last = max(int(name.split(".")[2]) for name in modules)
    prefixes = f"{lora_targets.embedding}.", f"{lora_targets.head}.", f"model.layers.{last}."
    digest = hashlib.sha256()
    for sample in Checkpoint(model, lora_targets, prefixes).samples(prefixes):
        digest.update(sample.bfloat16().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


class _File:
    """A safetensors file that is kept open, so reads still see it if its path is replaced."""

    def __init__(self, path: Path) -> None:
        self.name, self._descriptor = path.name, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ValueError(f"the base model's {self.name} was overwritten; restart the server")

    def open(self) -> safe_open:
        """Map the file. Raises `ValueError` if it is damaged or was modified in place."""
        self.check_unchanged()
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
    """Where a tensor is stored, with its shape and safetensors dtype."""

    file: _File
    key: str
    shape: tuple[int, ...]
    dtype: str
    # (expert, first row), if the tensor is part of one that stacks all the experts.
    within: tuple[int, int] | None = None


class Checkpoint:
    """Implements `Weights` over a model's files, which are memory-mapped so only slices are read.

    A hub model's files are downloaded first. `prefixes` limits that to the files that contain
    tensors with such names.
    """

    def __init__(
        self, model: str, lora_targets: LoraTargets, prefixes: tuple[str, ...] = ("",)
    ) -> None:
        self._places: dict[str, _Place] = {}
        self._mappings: dict[_File, safe_open] = {}
        self._values_read = 0  # through those mappings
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
        """Open all of a model's weights, and check them against `spec`.

        Raises `ValueError` if a tensor is missing, quantized or of the wrong shape, or if a stored
        tensor is neither used nor known to be safe to ignore.
        """
        checkpoint, shapes = cls(model, spec.lora_targets), spec.tensor_shapes
        for name, place in checkpoint._places.items():
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            # transformers also ignores layers beyond the config's `num_hidden_layers`.
            is_cut_off = layer and int(layer[1]) >= len(spec.layers)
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
        """Yield a few evenly spaced rows of each matrix whose name has one of `prefixes`."""
        for name in sorted(self._places):
            file, key, shape, *_ = self._places[name]
            # Skip experts: the same model may store them stacked or one by one.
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
        if self._values_read > REMAP_VALUES:
            self._mappings, self._values_read = {}, 0
        place.file.check_unchanged()
        if (opened := self._mappings.get(place.file)) is None:
            opened = self._mappings[place.file] = place.file.open()
        part: Tensor = opened.get_slice(place.key)[tuple(index)]
        self._values_read += math.prod(shape[1:]) * len(part)  # whole rows are paged in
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
        """Register each expert's weight under its own name, as a slice of the stacked tensor."""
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
