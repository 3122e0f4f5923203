"""A baseline for the comparison: transformers + PEFT, with an adapter for each row of a batch."""

import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from deploy.bench.load import Run, Timing
from deploy.bench.traffic import BenchRequest
from deploy.bench.workload import ADAPTERS


class MixedBatch:
    def __init__(self, model: str, adapters: Path) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        # Use each device's fastest dtype. On most CPUs, torch's 16-bit matmuls are slower than
        # float32.
        dtype = torch.bfloat16 if self._device == "cuda" else torch.float32
        base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._model: Any = PeftModel.from_pretrained(base, adapters / ADAPTERS[0], ADAPTERS[0])
        for name in ADAPTERS[1:]:
            self._model.load_adapter(str(adapters / name), name)
        self._model.to(self._device).eval()

    def run(self, calls: list[BenchRequest], clients: int) -> Run:
        """Generate in static batches of `clients` requests.

        The requests of a batch must have equal prompt lengths and equal output lengths.
        """
        start, timings = time.perf_counter(), list[Timing]()
        for first in range(0, len(calls), clients):
            batch = calls[first : first + clients]
            ids = torch.tensor([call.prompt for call in batch], device=self._device)
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                adapter_names=[call.model for call in batch],
                min_new_tokens=batch[0].tokens,
                max_new_tokens=batch[0].tokens,
                do_sample=False,
            )
            timings += [Timing(start, tokens=len(row) - ids.shape[1]) for row in output.cpu()]
        return Run(time.perf_counter() - start, timings)
