"""The peer: transformers + PEFT, with each row of a batch on its own adapter."""

import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from deploy.bench.workload import ADAPTERS, CONCURRENCY, OUTPUT_TOKENS, Call


class MixedBatch:
    def __init__(self, model: str, adapters: Path) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        # Each device's fast type: torch's 16-bit products are slower than float32 on most CPUs.
        dtype = torch.bfloat16 if self._device == "cuda" else torch.float32
        base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._model: Any = PeftModel.from_pretrained(base, adapters / ADAPTERS[0], ADAPTERS[0])
        for name in ADAPTERS[1:]:
            self._model.load_adapter(str(adapters / name), name)
        self._model.to(self._device).eval()

    def throughput(self, calls: list[Call]) -> float:
        """Output tokens a second, prefill included, in batches of `CONCURRENCY`."""
        start, tokens = time.perf_counter(), 0
        for first in range(0, len(calls), CONCURRENCY):
            names, prompts = zip(*calls[first : first + CONCURRENCY], strict=True)
            ids = torch.tensor(prompts, device=self._device)
            output = self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                adapter_names=list(names),
                min_new_tokens=OUTPUT_TOKENS,
                max_new_tokens=OUTPUT_TOKENS,
                do_sample=False,
            )
            tokens += output.cpu().numel() - ids.numel()
        return tokens / (time.perf_counter() - start)
