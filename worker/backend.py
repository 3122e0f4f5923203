"""A rank's device, dtypes and kernel implementations, which are chosen together."""

from dataclasses import dataclass
from importlib import import_module
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lora.kernels import LoraKernels
from worker.config import EngineConfig
from worker.kernels import Kernels


@dataclass(frozen=True)
class Backend:
    device: torch.device
    storage_dtype: torch.dtype  # dtype of the weights, KV and adapters
    compute_dtype: torch.dtype  # dtype of the activations
    kernels: Kernels
    lora_kernels: LoraKernels

    @classmethod
    def choose(cls, config: EngineConfig, storage_dtype: torch.dtype) -> "Backend":
        """The backend for `config`. On a GPU it uses the current CUDA device."""
        name = config.kernels or ("gpu" if config.on_gpu else "cpu")
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if config.on_gpu else "cpu")
        # Kernels are imported by name, since a machine may have only one of Triton and Numba.
        return cls(
            device=device,
            storage_dtype=storage_dtype,
            compute_dtype=storage_dtype if config.on_gpu or name == "gpu" else torch.float32,
            kernels=cast(Kernels, import_module(f"worker.kernels.{name}")),
            lora_kernels=cast(LoraKernels, import_module(f"lora.kernels.{name}")),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.int32) -> Tensor:
        """Copy host values to the device, without waiting for the work that is queued there."""
        host = torch.as_tensor(values, dtype=dtype)
        return (host.pin_memory() if self.on_gpu else host).to(self.device, non_blocking=True)

    def fence(self) -> torch.cuda.Event | None:
        """A CUDA event that completes after the work queued so far on the current stream.

        Returns `None` on a CPU, where all work is synchronous.
        """
        return torch.cuda.current_stream().record_event() if self.on_gpu else None
