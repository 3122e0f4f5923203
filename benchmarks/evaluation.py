"""`polyrank eval` against a plain PEFT loop, on 16 checkpoints: `python -m benchmarks.evaluation`.

Both sides compute in float32. Their times include loading the adapters, but not the base model.
"""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from deploy.bench.workload import MODEL
from deploy.config.settings import Settings
from deploy.offline.engine import offline_engine
from deploy.offline.evaluation import load_all, score_all
from deploy.offline.examples import Example
from worker.config import EngineConfig
from worker.models.files import fetch_weights, locate
from worker.rank_plan import RankPlan
from worker.weights.synthetic import write_random_adapter

CHECKPOINTS, RANK, LINES = 16, 16, 16
BATCH = 8  # the default of transformers' `Trainer`


def held_out() -> list[tuple[str, str]]:
    """Prompts and completions: the halves of the licence's first paragraphs."""
    paragraphs = map(str.split, (Path(__file__).parents[1] / "LICENSE").read_text().split("\n\n"))
    long = [(words, len(words) // 2) for words in paragraphs if len(words) > 20][:LINES]
    return [(" ".join(words[:half]), " " + " ".join(words[half:])) for words, half in long]


async def with_polyrank(
    folders: list[str], pairs: list[tuple[str, str]]
) -> tuple[float, list[float]]:
    """The seconds taken, and the losses of the base and of each checkpoint."""
    examples = [Example(1, prompt, prompt + completion) for prompt, completion in pairs]
    async with offline_engine(Settings(model=MODEL, dtype="float32"), "a benchmark") as calls:
        start = time.perf_counter()
        scores = await score_all(calls, await load_all(calls, folders), examples)
        return time.perf_counter() - start, [score.loss for score in scores]


@torch.inference_mode()
def with_peft(folders: list[str], pairs: list[tuple[str, str]]) -> tuple[float, list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    start, losses = time.perf_counter(), []
    for folder in [None, *folders]:
        model: Any = PeftModel.from_pretrained(base, folder) if folder else base
        total, count = 0.0, 0
        for first in range(0, len(pairs), BATCH):
            batch = pairs[first : first + BATCH]
            inputs = tokenizer(list(map("".join, batch)), padding=True, return_tensors="pt")
            labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
            for row, (prompt, _) in zip(labels, batch, strict=True):
                row[: len(tokenizer(prompt).input_ids)] = -100
            scored = int((labels != -100).sum())
            total, count = (
                total + scored * model(**inputs, labels=labels).loss.item(),
                count + scored,
            )
        losses.append(total / count)
        base = model.unload() if folder else base
    return time.perf_counter() - start, losses


def main() -> None:
    fetch_weights(MODEL)
    spec, pairs = RankPlan(EngineConfig(str(locate(MODEL)))).spec, held_out()
    with tempfile.TemporaryDirectory() as run:
        folders = [f"{run}/checkpoint-{step}" for step in range(CHECKPOINTS)]
        for seed, folder in enumerate(folders):
            write_random_adapter(Path(folder), spec, RANK, seed)
        our_s, ours = asyncio.run(with_polyrank(folders, pairs))
        their_s, theirs = with_peft(folders, pairs)
    error = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"Polyrank {our_s:.1f} s, PEFT {their_s:.1f} s: {their_s / our_s:.2f}x")
    print(f"The losses differ by at most {error:.1e}")


if __name__ == "__main__":
    main()
