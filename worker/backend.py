"""A rank's device, dtypes and kernel implementations, which are chosen together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lora.kernels import LoraKernels, SiteTables, Tiles
from worker.config import EngineConfig
from worker.kernels import Kernels


def _names(protocol: type) -> list[str]:
    return [name for name in vars(protocol) if not name.startswith("_")]


KERNEL_NAMES = *_names(Kernels), *_names(LoraKernels)
LoraLinear = Callable[[Tensor, Any, SiteTables, Tiles], Tensor]


@dataclass(frozen=True)
class Backend:
    device: torch.device
    storage_dtype: torch.dtype  # dtype of the weights, KV and adapters
    compute_dtype: torch.dtype  # dtype of the activations
    kernels: Kernels
    lora_kernels: LoraKernels
    # `Kernels.linear` and then `LoraKernels.add_low_rank` in one kernel, if the backend has one.
    lora_linear: LoraLinear | None = None

    @classmethod
    def choose(cls, config: EngineConfig, storage_dtype: torch.dtype) -> "Backend":
        """The backend for `config`. On a GPU it uses the current CUDA device."""
        name = ("gpu" if config.on_gpu else "cpu") if config.kernels == "auto" else config.kernels
        if config.on_gpu:  # by default, cuBLAS may add up the parts of a product in 16 bits
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if config.on_gpu else "cpu")
        # Kernels are imported by name, since a machine may have only one of Triton and Numba.
        kernels = import_module(f"worker.kernels.{name}")
        return cls(
            device=device,
            storage_dtype=storage_dtype,
            compute_dtype=storage_dtype if config.on_gpu or name == "gpu" else torch.float32,
            kernels=cast(Kernels, kernels),
            lora_kernels=cast(LoraKernels, import_module(f"lora.kernels.{name}")),
            lora_linear=getattr(kernels, "lora_linear", None),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def with_kernels(self, replacements: Mapping[str, Callable[..., Any]]) -> "Backend":
        """This backend with some of its kernels replaced, by name."""

        def module(kernels: object, names: Iterable[str]) -> Any:
            return SimpleNamespace(**{n: replacements.get(n, getattr(kernels, n)) for n in names})

        return replace(
            self,
            kernels=module(self.kernels, _names(Kernels)),
            lora_kernels=module(self.lora_kernels, _names(LoraKernels)),
            lora_linear=None,
        )

    def kernel(self, name: str) -> Callable[..., Any]:
        module = self.kernels if name in _names(Kernels) else self.lora_kernels
        return cast(Callable[..., Any], getattr(module, name))

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.int32) -> Tensor:
        """Copy host values to the device, without waiting for the work that is queued there."""
        host = torch.as_tensor(values, dtype=dtype)
        return (host.pin_memory() if self.on_gpu else host).to(self.device, non_blocking=True)

    def fence(self) -> torch.cuda.Event | None:
        """A CUDA event that completes after the work queued so far on the current stream.

        Returns `None` on a CPU, where all work is synchronous.
        """
        return torch.cuda.current_stream().record_event() if self.on_gpu else None
