"""Reading an adapter's tensors from safetensors files or from pickled `.bin` files."""

import json
import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora.checkpoint.bind.claims import FLOAT_TYPES, TensorInfo
from lora.checkpoint.plan import Factor
from lora.checkpoint.refusal import RefusedError

TYPES = dict(zip(FLOAT_TYPES, (torch.float32, torch.float16, torch.bfloat16), strict=True))
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# For each dtype: the unsigned NumPy type of the same size, and the mask of the exponent bits.
EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}

Header = dict[str, TensorInfo]
Read = Callable[[str], Tensor]
Raw = dict[str, NDArray[np.uint8]]  # Each tensor's bytes, memory-mapped from a safetensors file


class Tensors:
    """An adapter's tensors, read on demand.

    `header` maps each key to a shape and dtype. `read(key)` returns a CPU tensor in its stored
    dtype. That tensor is cached, so callers must not modify it.
    """

    def __init__(self, header: Header, read: Read, raw: Raw | None = None) -> None:
        self.header, self._raw = header, raw
        # Cached because a stacked tensor is read once for each expert.
        self.read: Read = lru_cache(4)(read)

    @classmethod
    def open(cls, path: Path) -> "Tensors":
        """Open one weights file. Raises `RefusedError` if it is damaged or holds more than tensors.

        The file is memory-mapped, unless it is in torch's legacy format, so reading only the header
        is cheap.
        """
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise RefusedError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        try:
            return cls(*(_open_pickle if path.suffix == ".bin" else _open_safetensors)(path))
        except pickle.UnpicklingError as error:
            raise RefusedError(
                f"{path.name} holds more than tensors; save it as safetensors"
            ) from error
        except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, KeyError) as error:
            raise RefusedError(f"{path.name} is cut off or damaged: {error!s:.200}") from error

    @classmethod
    def joined(cls, shards: list["Tensors"]) -> "Tensors":
        """Combine the files of a sharded checkpoint. Raises `RefusedError` if a key repeats."""
        if len(shards) == 1:
            return shards[0]
        owners: dict[str, Tensors] = {}
        for shard in shards:
            if repeated := owners.keys() & shard.header.keys():
                raise RefusedError(f"{min(repeated)} is in two shards")
            owners |= dict.fromkeys(shard.header, shard)
        header = {key: shard.header[key] for key, shard in owners.items()}
        return cls(header, lambda key: owners[key].read(key))

    def is_finite(self, key: str) -> bool:
        if self._raw is None or self.header[key].dtype not in TYPES:
            return bool(self.read(key).isfinite().all())
        # NaN and infinity have all exponent bits set. This is several times faster than `isfinite`.
        bits, exponent = EXPONENTS[self.header[key].dtype]
        return bool((self._raw[key].view(bits) & exponent).max(initial=0) < exponent)

    def factor(self, factor: Factor) -> Tensor:
        """Return an A or B matrix as float32. It may share memory with the cached tensor."""
        matrix = self.read(factor.key).flatten(1)  # Unsloth may store B as [outputs, experts, rank]
        return (matrix.T if factor.transposed else matrix)[factor.rows, factor.cols].float()

    def stack(self, factors: list[Factor]) -> Tensor:
        """Stack factors of one shape into a new float32 tensor, which the caller may modify."""
        keys = [factor.key for factor in factors if factor == Factor(factor.key)]
        if self._raw and len(keys) == len(factors) and len({self.header[k] for k in keys}) == 1:
            # Concatenate the raw bytes. Creating a tensor for each factor would take as long as all
            # the rest of a small adapter's load.
            shape, name = self.header[keys[0]]
            joined = torch.from_numpy(np.concatenate([self._raw[key] for key in keys]))
            return joined.view(TYPES[name]).view(-1, *shape).float()
        return torch.stack([self.factor(factor) for factor in factors])


def _open_safetensors(path: Path) -> tuple[Header, Read, Raw]:
    checked, data = safe_open(path, "pt"), np.asarray(np.memmap(path, mode="r"))
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries, body = json.loads(data[8:end].tobytes()), data[end:]
    header, raw = {}, {}
    for key in checked.offset_keys():
        header[key] = TensorInfo(tuple(entries[key]["shape"]), entries[key]["dtype"])
        raw[key] = body[slice(*entries[key]["data_offsets"])]
    return header, checked.get_tensor, raw


def _open_pickle(path: Path) -> tuple[Header, Read]:
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in tensors.items()
    ):
        raise pickle.UnpicklingError
    header = {
        key: TensorInfo(tuple(tensor.shape), TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)))
        for key, tensor in tensors.items()
    }
    return header, lambda key: tensors[key].detach()
