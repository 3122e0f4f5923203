"""Runs every check that needs a GPU: `python -m benchmarks.gpu`, from a clone.

These are workload G (see `benchmarks.workload_g`), PEFT's mixed-adapter batch on the same model
shapes, and the GPU tests. Ray is not needed.
"""

import gc
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from benchmarks.workload_g import LLAMA_8B, Figure, Workload, run_on_gpu

LIMIT_S = 570  # seconds after the start at which the tests are stopped
PEFT_STEPS = 8
TEST_PROCESSES = 8  # pytest-xdist workers, which mostly wait for Triton's compiler
ALONE = "arena_fills"  # this test measures the GPU's free memory, so it must run alone


def peft_decode_seconds(
    config: PreTrainedConfig, workload: Workload, adapters: int, device: str
) -> float:
    """The fastest of `PEFT_STEPS` decode steps in PEFT, with `adapters` adapters in the batch."""
    lora = LoraConfig(r=workload.rank, target_modules="all-linear", init_lora_weights=False)
    names = [f"adapter-{row % adapters}" for row in range(workload.batch)]
    with torch.device(device), torch.no_grad():
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model: Any = get_peft_model(base, lora, names[0])
        for name in names[1:adapters]:
            model.add_adapter(name, lora)
        model.to(torch.bfloat16).eval()  # PEFT's float32 adapters would be slower
        tokens = torch.randint(config.vocab_size, (workload.batch, workload.context))
        past, seconds = None, []
        for _ in range(1 + PEFT_STEPS):
            start = time.perf_counter()
            out = model(tokens, past_key_values=past, adapter_names=names, logits_to_keep=1)
            tokens, past = out.logits.argmax(2), out.past_key_values
            tokens.cpu()  # synchronizes with the GPU
            seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _tests_pass(deadline: float, *arguments: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *arguments]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], timeout=deadline - time.monotonic()
        )
    except subprocess.TimeoutExpired:
        print("The tests ran out of time. `python -m pytest -m gpu` has no limit")
        return False
    return done.returncode == 0


def _free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> int:
    deadline = time.monotonic() + LIMIT_S
    ours = run_on_gpu()[-1]
    config = AutoConfig.for_model("llama", **LLAMA_8B)
    theirs = peft_decode_seconds(config, Workload(), ours.adapters, "cuda")
    print(Figure("Decode, over PEFT's mixed batch", theirs / ours.decode_seconds, 20), flush=True)
    _free_gpu_memory()
    together = _tests_pass(deadline, "-k", f"not {ALONE}", f"--numprocesses={TEST_PROCESSES}")
    return 0 if _tests_pass(deadline, "-k", ALONE) and together else 1


if __name__ == "__main__":
    sys.exit(main())
