"""What a rank keeps outside its arena: packed adapters, and DoRA's norms."""

import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from lora.memory.packing import PackedAdapter
from tests.engine.test_faults import room_for_one
from tests.tiny import random_prompt
from worker.runner import norm_store
from worker.runner.host_cache import HostCache
from worker.weights.checkpoint import Checkpoint


@pytest.mark.parametrize("seed", range(10))
def test_adapters_of_any_sizes_share_one_slab_and_keep_their_values(seed):
    draw, cache = random.Random(seed), HostCache(40 * 64 * 4, torch.zeros(1, 64))
    adapters = {str(n): torch.randn(draw.choice([1, 3, 5, 17, 41]), 64) for n in range(20)}
    empty, reads = np.zeros((0, 2)), []

    def holding(digest):
        def read():
            reads.append(digest)
            return PackedAdapter(adapters[digest].clone(), empty, empty, empty, 1)

        return cache.holding(digest, read, lambda: None)

    for _ in range(100):
        with ExitStack() as loads:
            held = {d: loads.enter_context(holding(d)) for d in draw.sample(sorted(adapters), 3)}
            for digest, packed in held.items():
                assert torch.equal(torch.stack(list(packed.pages)), adapters[digest])
            assert cache.size <= cache.limit
    digest = min(adapters, key=lambda digest: len(adapters[digest]))
    for _ in range(2):
        reads.clear()
        with holding(digest):
            pass
    assert reads == []


def test_a_second_load_of_dora_reads_no_base_weight(zoo, monkeypatch):
    def base_reads(name):
        reads.clear()
        driver.verify(driver.ask(zoo.adapter("llama", name), random_prompt(9)))
        return [name for name in reads if name.endswith("_proj.weight")]

    driver, reads, read = room_for_one(zoo, "all-r24", 3, host_cache_memory=0), [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *given: reads.append(given[1]) or read(*given))
    assert base_reads("dora")
    base_reads("all-r24")  # which evicts it
    assert (base_reads("dora"), driver.scheduler.adapters.loads) == ([], 3)


def test_a_full_store_of_norms_begins_anew(monkeypatch):
    monkeypatch.setattr(norm_store, "MAX_BYTES", 10_000)
    store = norm_store.NormStore()
    for value in range(5):
        store.put(str(value), {("q_proj", 0): np.full(1000, value, np.float32)})
    found = {value: store.get(str(value)) for value in range(5)}
    assert {value: set(own["q_proj", 0]) for value, own in found.items() if own} == {4: {4}}
