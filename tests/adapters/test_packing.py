"""How many bytes of an adapter a rank holds."""

import pytest
import torch
from transformers import AutoConfig

from benchmarks.workload_g import LLAMA_8B
from lora.checkpoint.bind import bind
from lora.checkpoint.bind.claims import TensorInfo
from lora.checkpoint.config import AdapterConfig
from lora.checkpoint.files import open_tensors, read_plan
from lora.checkpoint.update_values import UpdateValues
from lora.directory import DirectoryLayout
from lora.layout import Axis, Rule, Shard
from lora.memory.packing import pack
from lora.memory.page_plan import PagePlan
from worker.config import EngineConfig
from worker.models.families import read_spec, spec_of
from worker.rank_plan import RankPlan


def pages_on_llama_8b(rank, **settings):
    spec = spec_of(AutoConfig.for_model("llama", **LLAMA_8B))
    header = {
        f"{module.name}.lora_{factor}.weight": TensorInfo(shape, "BF16")
        for projection in spec.lora_targets.projections
        for module in projection.modules
        for factor, shape in [("A", (rank, projection.input.width)), ("B", (module.width, rank))]
    }
    plan = bind(spec.lora_targets, AdapterConfig(r=rank, target_modules="all-linear"), header)
    rank_plan = RankPlan(EngineConfig("", **settings), spec=spec)
    return PagePlan(plan, rank_plan.layout).pages, rank_plan.page_bytes


@pytest.mark.parametrize(("rank", "pages"), [(1, 3), (8, 20), (16, 40), (64, 160)])
def test_an_adapter_costs_its_own_bytes(rank, pages):
    assert pages_on_llama_8b(rank) == (pages, 2 << 20)


@pytest.mark.parametrize("rank", [3, 16])
@pytest.mark.parametrize("size", [2, 4, 8])
def test_fully_sharded_a_rank_holds_its_share_of_the_bytes(rank, size):
    whole = rank * 5 << 20
    pages, page_bytes = pages_on_llama_8b(rank, tensor_parallel_size=size, fully_sharded_loras=True)
    assert whole / size <= pages * page_bytes <= 1.07 * whole / size
    pages, page_bytes = pages_on_llama_8b(rank, tensor_parallel_size=size)
    assert pages * page_bytes > 1.3 * whole / size


def test_fully_sharded_images_hold_every_value_exactly_once(zoo):
    folder = zoo.adapter("llama2", "all-r3")
    lora_targets = read_spec(zoo.model("llama2")).lora_targets
    plan = read_plan(folder, lora_targets)

    def values(shard):
        layout, tensors = DirectoryLayout(lora_targets, shard, True, 1024), open_tensors(folder)
        pages = pack(
            PagePlan(plan, layout), UpdateValues(tensors, None, "cpu"), torch.float32
        ).pages
        return pages[pages != 0]

    shares, whole = [values(Shard(rank, 4)) for rank in range(4)], values(Shard())
    assert {len(share) for share in shares} == {len(whole) // 4}
    assert torch.equal(torch.cat(shares).sort().values, whole.sort().values)


@pytest.mark.parametrize(
    ("axis", "starts", "length"),
    [
        (Axis("", 6), [0, 0, 0, 0], 6),
        (Axis("", 8, 10, Rule.SPLIT), [0, 20, 40, 60], 20),
        (Axis("", 8, 10, Rule.SHARE), [0, 20, 40, 60], 20),
        (Axis("", 2, 10, Rule.SHARE), [0, 0, 10, 10], 10),
        (Axis("", 9, 1, Rule.PAD), [0, 3, 6, 9], 3),
    ],
)
def test_axis_rules(axis, starts, length):
    assert [axis.take(Shard(rank, 4)) for rank in range(4)] == [
        range(s, s + length) for s in starts
    ]


@pytest.mark.parametrize("rule", [Rule.SPLIT, Rule.SHARE])
def test_a_size_that_does_not_divide_is_refused(rule):
    with pytest.raises(ValueError, match="4 does not divide the model's 3 heads"):
        Axis("heads", 3, 8, rule).take(Shard(0, 4))
