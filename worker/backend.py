"""A rank's device, number types and kernels, chosen together."""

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
    stored: torch.dtype  # weights, KV and adapters
    computed: torch.dtype  # activations
    kernels: Kernels
    lora_kernels: LoraKernels

    @classmethod
    def choose(cls, config: EngineConfig, stored: torch.dtype) -> "Backend":
        name = config.kernels or ("gpu" if config.on_gpu else "cpu")
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if config.on_gpu
            else torch.device("cpu")
        )
        # Imported by name, since a machine may lack the compiler for the other device.
        return cls(
            device=device,
            stored=stored,
            computed=stored if config.on_gpu or name == "gpu" else torch.float32,
            kernels=cast(Kernels, import_module(f"worker.kernels.{name}")),
            lora_kernels=cast(LoraKernels, import_module(f"lora.kernels.{name}")),
        )

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def upload(self, values: ArrayLike, dtype: torch.dtype = torch.int32) -> Tensor:
        """Host values on the device, without waiting for the work queued there."""
        host = torch.as_tensor(values, dtype=dtype)
        return (host.pin_memory() if self.on_gpu else host).to(self.device, non_blocking=True)

    def fence(self) -> torch.cuda.Event | None:
        """An event that passes once the work queued so far is done. A CPU queues none."""
        return torch.cuda.current_stream().record_event() if self.on_gpu else None
