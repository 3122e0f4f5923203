"""An adapter's tensors, in either of the formats that PEFT writes."""

import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lora.bind import TensorInfo
from lora.plan import Factor
from lora.refusal import RefusedError

TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Tensors:
    def __init__(self, header: dict[str, TensorInfo], read: Callable[[str], Tensor]) -> None:
        self.header = header
        # Stacked factors are asked for once for each expert.
        self.read: Callable[[str], Tensor] = lru_cache(4)(read)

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
        except (SafetensorError, RuntimeError, EOFError, OSError) as error:
            raise RefusedError(f"{path.name} is cut off or damaged: {error!s:.200}") from error

    def factor(self, factor: Factor) -> Tensor:
        return self.read(factor.key)[factor.rows, factor.cols].float()

    def stack(self, factors: list[Factor]) -> Tensor:
        """Factors of one shape, as float32."""
        parts = [self.read(f.key) if f == Factor(f.key) else self.factor(f) for f in factors]
        return torch.stack(parts).float()


def _safe(path: Path) -> tuple[dict[str, TensorInfo], Callable[[str], Tensor]]:
    file = safe_open(path, "pt")
    slices = {key: file.get_slice(key) for key in file.offset_keys()}
    header = {key: TensorInfo(tuple(s.get_shape()), s.get_dtype()) for key, s in slices.items()}
    return header, file.get_tensor


def _pickled(path: Path) -> tuple[dict[str, TensorInfo], Callable[[str], Tensor]]:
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
