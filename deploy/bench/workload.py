"""The model and adapters of workload W, the CPU benchmark in docs/performance.md."""

from pathlib import Path

from lora.checkpoint.files import checked_digest, read_plan
from lora.memory.page_plan import PagePlan
from worker.messages import Adapter
from worker.rank_plan import RankPlan
from worker.weights.synthetic import write_random_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = [f"adapter-{index}" for index in range(32)]
RANKS = (8, 16, 32, 64)


def write_adapters(rank_plan: RankPlan, root: Path) -> list[Adapter]:
    """Write a random adapter under `root` for each of `ADAPTERS`; return them in that order."""
    adapters = []
    for index, name in enumerate(ADAPTERS):
        write_random_adapter(root / name, rank_plan.spec, RANKS[index % len(RANKS)], seed=index)
        plan = read_plan(root / name, rank_plan.spec.lora_targets)
        pages = PagePlan(plan, rank_plan.layout).pages
        adapters.append(Adapter(checked_digest(root / name), str(root / name), pages))
    return adapters
