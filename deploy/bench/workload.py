"""The adapters and requests of workload W."""

import random
from pathlib import Path
from typing import NamedTuple

from worker.spec import ModelSpec
from worker.synthetic import write_random_adapter

ADAPTERS = [f"adapter-{index}" for index in range(32)]
RANKS = (8, 16, 32, 64)
REQUESTS, CONCURRENCY = 64, 32
PROMPT_TOKENS = OUTPUT_TOKENS = 64


class Call(NamedTuple):
    model: str
    prompt: list[int]


def write_adapters(spec: ModelSpec, folder: Path) -> None:
    for index, name in enumerate(ADAPTERS):
        write_random_adapter(folder / name, spec, RANKS[index % len(RANKS)], seed=index)


def calls(models: list[str], vocabulary_size: int, draw: random.Random) -> list[Call]:
    """Fresh prompts each time, so that no round gains from the prefix cache."""
    return [
        Call(models[index % len(models)], draw.choices(range(vocabulary_size), k=PROMPT_TOKENS))
        for index in range(REQUESTS)
    ]
