"""The tensors in a base model's safetensors files, as they are stored."""

import math
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

from safetensors import SafetensorError, safe_open
from torch import Tensor

from worker.models.files import tensor_name

# A mapping keeps in memory all that was read through it, and making one parses the file's header.
# So files are mapped anew once this many values have been read.
REMAP_VALUES = 1 << 26
FLOAT_TYPES = "F64", "F32", "F16", "BF16"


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


class Place(NamedTuple):
    """Where a tensor is stored, with its shape and safetensors dtype."""

    file: _File
    key: str
    shape: tuple[int, ...]
    dtype: str
    # (expert, first row), if the tensor is part of one that stacks all the experts.
    within: tuple[int, int] | None = None
    transposed: bool = False  # whether that one has each expert's matrix transposed

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise ValueError(
                f"{self.key} has shape {list(self.shape)}; config.json implies {list(shape)}"
            )


class TensorFiles:
    """Files are memory-mapped, so only the slices that are asked for are read."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.places: dict[str, Place] = {}  # by `tensor_name`
        self._mappings: dict[_File, safe_open] = {}
        self._values_read = 0  # through those mappings
        for file in map(_File, paths):
            with file.open() as opened:
                for key in opened.offset_keys():
                    stored = opened.get_slice(key)
                    shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
                    self.places[tensor_name(key)] = Place(file, key, shape, dtype)

    def find(self, name: str) -> Place:
        if name not in self.places:
            raise ValueError(f"the checkpoint has no tensor {name}")
        return self.places[name]

    def read(self, name: str, *ranges: range) -> Tensor:
        """`ranges` index the leading dimensions, and are clipped to the tensor's size."""
        place = self.find(name)
        spans = zip(ranges, place.shape, strict=False)
        index = [slice(min(r.start, n), min(r.stop, n)) for r, n in spans]
        if self._values_read > REMAP_VALUES:
            self._mappings, self._values_read = {}, 0
        place.file.check_unchanged()
        if (opened := self._mappings.get(place.file)) is None:
            opened = self._mappings[place.file] = place.file.open()
        if not index:
            return opened.get_tensor(place.key)  # type: ignore[no-any-return]
        stored = opened.get_slice(place.key)
        part: Tensor = _unstacked(stored, place, *index) if place.within else stored[tuple(index)]
        self._values_read += math.prod(place.shape[1:]) * len(part)  # whole rows are paged in
        return part


def _unstacked(stored: Any, place: Place, rows: slice, *cols: slice) -> Tensor:
    """Read a slice of one expert's tensor from the one that stacks all the experts."""
    assert place.within is not None
    expert, first = place.within
    rows = slice(first + rows.start, first + rows.stop)
    if place.transposed:
        return cast(Tensor, stored[expert, *(cols or [slice(None)]), rows].T)
    if len(stored.get_shape()) == 4:  # MXFP4 cuts each row into its blocks
        return cast(Tensor, stored[expert, rows].flatten(1)[:, *cols])
    return cast(Tensor, stored[expert, rows, *cols])
