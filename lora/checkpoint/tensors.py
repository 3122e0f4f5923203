"""An adapter's tensors, in either of the formats that PEFT writes."""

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
EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}

Header = dict[str, TensorInfo]
Read = Callable[[str], Tensor]
Raw = dict[str, NDArray[np.uint8]]  # each tensor's bytes in the file


class Tensors:
    def __init__(self, header: Header, read: Read, raw: Raw | None = None) -> None:
        self.header, self._raw = header, raw
        self.read: Read = lru_cache(4)(read)  # stacked factors are asked for once for each expert

    @classmethod
    def open(cls, path: Path) -> "Tensors":
        """The file is memory-mapped, so its header costs next to nothing."""
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise RefusedError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
        try:
            return cls(*(_pickled if path.suffix == ".bin" else _safe)(path))
        except pickle.UnpicklingError as error:
            raise RefusedError(
                f"{path.name} holds more than tensors; save it as safetensors"
            ) from error
        except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, KeyError) as error:
            raise RefusedError(f"{path.name} is cut off or damaged: {error!s:.200}") from error

    @classmethod
    def joined(cls, shards: list["Tensors"]) -> "Tensors":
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
        # Several times quicker than torch's test.
        bits, exponent = EXPONENTS[self.header[key].dtype]
        return bool((self._raw[key].view(bits) & exponent).max(initial=0) < exponent)

    def factor(self, factor: Factor) -> Tensor:
        matrix = self.read(factor.key).flatten(1)  # Unsloth may give B one axis for the experts
        return (matrix.T if factor.transposed else matrix)[factor.rows, factor.cols].float()

    def stack(self, factors: list[Factor]) -> Tensor:
        """A fresh copy of factors of one shape, as float32."""
        keys = [factor.key for factor in factors if factor == Factor(factor.key)]
        if self._raw and len(keys) == len(factors) and len({self.header[k] for k in keys}) == 1:
            # Making a tensor of each would take as long as all the rest of a small adapter's load.
            shape, name = self.header[keys[0]]
            joined = torch.from_numpy(np.concatenate([self._raw[key] for key in keys]))
            return joined.view(TYPES[name]).view(-1, *shape).float()
        return torch.stack([self.factor(factor) for factor in factors])


def _safe(path: Path) -> tuple[Header, Read, Raw]:
    checked, data = safe_open(path, "pt"), np.asarray(np.memmap(path, mode="r"))
    end = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries, body = json.loads(data[8:end].tobytes()), data[end:]
    header, raw = {}, {}
    for key in checked.offset_keys():
        header[key] = TensorInfo(tuple(entries[key]["shape"]), entries[key]["dtype"])
        raw[key] = body[slice(*entries[key]["data_offsets"])]
    return header, checked.get_tensor, raw


def _pickled(path: Path) -> tuple[Header, Read]:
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
