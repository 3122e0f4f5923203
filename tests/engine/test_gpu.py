"""What only a GPU can show. The kernels' own GPU tests lie beside their others."""

import pytest
import torch
import torch.distributed as dist

from tests.engine.test_parity import MIX, MIX_OF_TYPES, ask_mix, plain_adapters
from tests.engine.test_quantization import in_fp8
from tests.harness import Local, engine_config, parallel
from tests.model_configs import FAMILIES, MORE_FAMILIES
from tests.tiny import Zoo, random_prompt
from worker.distributed.collectives import join_group

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model", FAMILIES)
def test_whole_models_against_peft(zoo, model):
    driver = Local(zoo.model(model), device="cuda", max_num_batched_tokens=100)
    driver.verify(*ask_mix(driver, zoo, model, [None, *plain_adapters(model), *MIX_OF_TYPES]))


@pytest.mark.parametrize("model", MORE_FAMILIES)
def test_the_further_families_against_peft(zoo, model):
    driver = Local(zoo.model(model), device="cuda", max_num_batched_tokens=100)
    assert driver.engine.worker.failures == {}
    driver.verify(*ask_mix(driver, zoo, model, [None, "all-r3", "dora", "saved"]))


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_16_bit_models_against_peft(zoo, dtype, bound):
    driver = Local(zoo.model("qwen3"), device="cuda", dtype=dtype)
    for answer in driver.finish(*ask_mix(driver, zoo, "qwen3")):
        assert driver.errors(answer).mean() < bound


def test_quantized_weights_and_kv_in_graphs(zoo, tmp_path):
    in_fp8(zoo.model("qwen3-moe"), tmp_path / "qwen3-moe")
    driver = Local(zoo.model("qwen3-moe"), device="cuda", quantization="fp8")
    driver.reference = tmp_path / "qwen3-moe"
    driver.verify(*ask_mix(driver, Zoo(tmp_path), "qwen3-moe", [None, "all-r3", "dora"]))
    other = Local(zoo.model("qwen3"), device="cuda", quantization="nf4", kv_cache_dtype="fp8")
    assert driver.engine.worker.failures == other.engine.worker.failures == {}


def test_graph_replay_equals_eager_as_the_adapter_mix_changes(zoo):
    def tokens(pipelined):
        driver, found = Local(zoo.model("llama"), device="cuda", pipelined=pipelined), []
        for names in (MIX[1:4], [None] * 3, MIX[3:], ["dora", None, "saved"]):
            adapters = [zoo.adapter("llama", name) for name in names]
            answers = [driver.ask(a, random_prompt(9, i), 8 + i) for i, a in enumerate(adapters)]
            driver.verify(*answers)
            found += [answer.tokens for answer in answers]
        return found

    assert tokens(pipelined=True) == tokens(pipelined=False)


def test_a_decode_step_never_waits_for_the_device(zoo):
    driver = Local(zoo.model("llama"), device="cuda")
    options = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "logit_bias": {3: 1.0}}
    answer = driver.ask(zoo.adapter("llama", "all-r3"), random_prompt(9), 20, **options)
    while not answer.updates:
        driver.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        readback = driver.engine.worker.launch(driver.scheduler.schedule())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(readback.wait().tokens) == 1


def test_the_arena_fills_the_share_of_the_card_that_it_is_given(zoo):
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = 1 - (free - (3 << 30)) / total
    driver = Local(
        zoo.model("llama"), device="cuda", cache_memory=None, gpu_memory_utilization=share
    )
    driver.verify(driver.ask(None, random_prompt(9)))
    assert 1 << 30 < driver.runner.arena.nbytes < 3 << 30


def test_nccl_collectives_are_captured_in_graphs(zoo):
    group = join_group(engine_config("", device="cuda"), 0, dist.HashStore())
    driver = Local(zoo.model("llama"), group, device="cuda", fully_sharded_loras=True)
    try:
        driver.verify(*ask_mix(driver, zoo, "llama"))
    finally:
        driver.runner.graphs = None  # NCCL cannot end while a graph holds its kernels
        dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fully_sharded", [False, True])
def test_nccl_between_ranks(zoo, fully_sharded):
    with parallel(
        zoo.model("qwen3"), 2, device="cuda", fully_sharded_loras=fully_sharded
    ) as driver:
        driver.verify(*ask_mix(driver, zoo, "qwen3"))
