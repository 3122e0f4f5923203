"""Workloads S and W, with `--speculation auto` against `off`: `python -m benchmarks.speculation`.

Two engines with no Ray or HTTP take turns. Each measurement has a `cache_salt` of its own, so it
can draft from no earlier one's answers.
"""

import asyncio
import random
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from cluster.api.calls import Calls
from cluster.api.openai.encode import encoder_for
from cluster.control.messages import STATUS_S
from cluster.types import Json
from deploy.bench.traffic import Traffic
from deploy.bench.workload import ADAPTERS, MODEL, write_adapters
from deploy.config.settings import Settings
from deploy.offline.arguments import Row
from deploy.offline.engine import offline_engine
from worker.config import EngineConfig
from worker.messages import DraftCounts
from worker.rank_plan import RankPlan

ROOT = Path(__file__).parents[1]
ROUNDS, REQUESTS, EARLIER = 3, 8, 50
# No topic is among those that the example adapters were trained on.
TOPICS = [
    "a glacier", "jazz", "a telescope", "cheese", "a submarine", "tennis", "a camera", "Canada",
    "an octopus", "a bridge", "geometry", "a hurricane", "paper", "a violin", "a battery", "Mars",
    "a lighthouse", "tea", "an airport", "a magnet",
]  # fmt: skip
FORMS = "What is {}?", "Describe {}.", "Why is {} interesting?"


class Case(NamedTuple):
    earlier: list[Row]  # answered before the clock starts
    timed: list[Row]


def edits(draw: random.Random) -> Case:
    """Paragraphs of the licence are pasted with a misspelt word, and written out again."""
    paragraphs = (" ".join(text.split()) for text in (ROOT / "LICENSE").read_text().split("\n\n"))
    texts = draw.sample([text for text in paragraphs if 300 < len(text) < 900], REQUESTS)
    prompts = (
        f"Draft:\n{text.replace(' the ', ' teh ', 1)}\n\nThe same, with its spelling fixed:\n"
        + " ".join(text.split()[:3])
        for text in texts
    )
    fields = {"temperature": 0, "max_tokens": 128, "stop": "\n"}
    return Case([], [Row("prompt", prompt, None, fields) for prompt in prompts])


def json_answers(draw: random.Random) -> Case:
    """The timed questions are on topics that no earlier one has."""
    topics = draw.sample(TOPICS, len(TOPICS))
    earlier = [form.format(topic) for topic in topics[REQUESTS:] for form in FORMS]
    earlier += [f"Name a use of {topic}." for topic in topics[REQUESTS:]]
    earlier += ["Hi there!", "What can you do?"]
    timed = [draw.choice(FORMS).format(topic) for topic in topics[:REQUESTS]]
    fields = {"temperature": 0, "max_tokens": 64}

    def rows(texts: list[str]) -> list[Row]:
        return [Row("messages", [{"role": "user", "content": t}], "json", fields) for t in texts]

    return Case(rows(earlier[:EARLIER]), rows(timed))


def random_tokens(draw: random.Random) -> Case:
    fields = {"temperature": 2, "max_tokens": 64, "ignore_eos": True, "seed": 0}
    prompts = (draw.choices(range(10_000), k=64) for _ in range(REQUESTS))
    return Case([], [Row("prompt", prompt, "json", fields) for prompt in prompts])


def workload_w(draw: random.Random) -> Case:
    fields = {"temperature": 0, "ignore_eos": True}
    load = [Row("prompt", [0], name, fields | {"max_tokens": 1}) for name in ADAPTERS]
    calls = Traffic().calls(ADAPTERS, draw)
    timed = [Row("prompt", c.prompt, c.model, fields | {"max_tokens": c.tokens}) for c in calls]
    return Case(load, timed)


# Each case, and the numbers of streams with which it runs.
CASES = {
    "An edit": (edits, [1, REQUESTS]),
    "The JSON adapter": (json_answers, [1, REQUESTS]),
    "Random tokens": (random_tokens, [1, REQUESTS]),
    "Workload W": (workload_w, [Traffic().clients]),
}


class Result(NamedTuple):
    seconds: float
    tokens: list[list[int]]
    drafts: DraftCounts


async def run(calls: Calls, case: Case, streams: int) -> Result:
    config, salt = calls.service.config, {"cache_salt": uuid.uuid4().hex}

    async def ask(row: Row, turns: asyncio.Semaphore) -> list[int]:
        body = row._replace(fields=row.fields | salt | {"logprobs": None}).body(config.model_name)
        async with turns:
            answer: Json = await calls.complete(encoder_for(body, config))
        return list(answer["choices"][0]["token_ids"])

    async def ask_all(rows: list[Row], at_once: int) -> list[list[int]]:
        turns = asyncio.Semaphore(at_once)
        return await asyncio.gather(*(ask(row, turns) for row in rows))

    async def counts() -> DraftCounts:
        await asyncio.sleep(2 * STATUS_S)
        (status,) = calls.service.engine_client.overview().replicas.values()
        return status.stats.drafts

    await ask_all(case.earlier, EARLIER)
    before, start = await counts(), time.perf_counter()
    tokens = await ask_all(case.timed, streams)
    seconds = time.perf_counter() - start
    return Result(seconds, tokens, (await counts()).plus(-before.drafted, -before.accepted))


async def main() -> None:
    ratios, drafts = defaultdict(list), defaultdict[tuple[str, int], DraftCounts](DraftCounts)
    async with AsyncExitStack() as stack:
        folder, engines = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        write_adapters(RankPlan(EngineConfig(MODEL)), folder)
        example = f"json={ROOT}/examples/adapters/json"
        for mode in "off", "auto":
            settings = Settings(
                model=MODEL, lora_dir=folder, lora_modules=[example], speculation=mode
            )
            engines.append(await stack.enter_async_context(offline_engine(settings, "a benchmark")))
        for seed in range(ROUNDS):
            for name, (make, counts) in CASES.items():
                for streams in counts:
                    case = make(random.Random(seed))
                    off, auto = [await run(calls, case, streams) for calls in engines]
                    if off.tokens != auto.tokens:
                        raise SystemExit(f"{name}: drafts changed the tokens")
                    ratios[name, streams].append(off.seconds / auto.seconds)
                    drafts[name, streams] = drafts[name, streams].plus(*auto.drafts)
    for (name, streams), own in ratios.items():
        drafted, accepted = drafts[name, streams]
        each = ", ".join(f"{ratio:.2f}" for ratio in own)
        print(
            f"{name}, {streams} at once: {median(own):.2f}x ({each}); accepted {accepted}/{drafted}"
        )


if __name__ == "__main__":
    asyncio.run(main())
