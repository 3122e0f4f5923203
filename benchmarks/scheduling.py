"""Measures the scheduler's CPU time per decode step: `python -m benchmarks.scheduling`."""

import time
from statistics import median

from worker.messages import Adapter, Capacity, Request, SamplingParams
from worker.scheduler.scheduler import Scheduler
from worker.scheduler.step import ModelRunnerOutput

MAX_NUM_SEQS, ADAPTERS, STEPS = 256, 32, 256
# Each case is (context length in tokens, number of waiting sequences).
CASES = (512, 0), (5120, 0), (512, 1024), (512, 10_240)


def step_seconds(context: int, queued: int) -> float:
    """The median time to schedule a decode step for a full batch and to process its output."""
    scheduler = Scheduler(
        Capacity(1 << 17, 1, 1 << 15), MAX_NUM_SEQS, ADAPTERS, MAX_NUM_SEQS * context
    )
    for index in range(MAX_NUM_SEQS + queued):
        adapter = Adapter(str(index % ADAPTERS), "", 40)
        scheduler.add(Request(str(index), [index] * context, adapter, SamplingParams(2 * STEPS)))
    for load in scheduler.schedule().loads:
        scheduler.on_adapter_loaded(load.adapter.digest, "")
    outcome, seconds = ModelRunnerOutput(dict.fromkeys(range(MAX_NUM_SEQS), 1)), []
    for _ in range(STEPS):
        start = time.perf_counter()
        scheduler.schedule()
        scheduler.reject_overflow(queued)
        updates = scheduler.complete(outcome)
        seconds.append(time.perf_counter() - start)
    assert len(updates) == MAX_NUM_SEQS
    return median(seconds)


def main() -> None:
    print(f"{'context':>8}{'queued':>8}{'ms a step':>11}")
    for context, queued in CASES:
        print(f"{context:>8}{queued:>8}{1e3 * step_seconds(context, queued):>11.2f}")


if __name__ == "__main__":
    main()
