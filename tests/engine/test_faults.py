"""Faults that users have met on other LoRA servers, each on a tiny model with the same trait."""

import shutil
import threading
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from lora.checkpoint.folder import WEIGHTS
from tests.adapter_configs import INVOCATION, TABLES
from tests.harness import Local, describe, engine_config, parallel
from tests.model_configs import GEMMA, VOCABULARY
from tests.tiny import random_prompt, save_adapter, save_model
from worker.rank_plan import RankPlan
from worker.runner import adapter_loader
from worker.scheduler.prefix_cache import find_prefix
from worker.scheduler.sequence import Sequence

both_loops = pytest.mark.parametrize("pipelined", [False, True], ids=["plain", "pipelined"])


def room_for_one(zoo, name, kv_pages, **options):
    """An engine whose arena holds this adapter and so much KV, and never two such adapters."""
    rank_plan = RankPlan(engine_config(zoo.model("llama")))
    pages = describe(zoo.adapter("llama", name), rank_plan).pages
    assert kv_pages < pages
    return Local(
        zoo.model("llama"), cache_memory=(pages + kv_pages) * rank_plan.page_bytes, **options
    )


@both_loops
def test_o_proj_is_as_wide_as_the_heads_not_the_hidden_size(zoo, pipelined):
    driver = Local(zoo.model("qwen3"), pipelined=pipelined)
    driver.verify(driver.ask(zoo.adapter("qwen3", "q"), random_prompt(9)))
    driver.verify(driver.ask(zoo.adapter("qwen3", "o"), random_prompt(9)))


@both_loops
def test_a_batch_with_no_adapter_does_not_get_the_last_one(zoo, pipelined):
    driver = Local(zoo.model("llama2"), pipelined=pipelined)
    prompts = [random_prompt(40), random_prompt(7)]
    for adapter in (zoo.adapter("llama2", "all-r3"), None):
        driver.verify(*(driver.ask(adapter, prompt) for prompt in prompts))


def test_four_fully_sharded_ranks_start_with_no_adapter_and_then_take_any(zoo):
    with parallel(
        zoo.model("llama"), 4, fully_sharded_loras=True, max_num_batched_tokens=8
    ) as driver:
        driver.verify(driver.ask(None, random_prompt(20)))
        driver.verify(driver.ask(zoo.adapter("llama", "o"), random_prompt(20)))
        driver.verify(
            driver.ask(zoo.adapter("llama", "added-saved"), [309, *random_prompt(20)], logprobs=310)
        )


@pytest.mark.parametrize("model", ["qwen3.5", "qwen3.5-vision"])
def test_two_checkpoint_modules_over_four_fused_segments(zoo, model):
    driver = Local(zoo.model(model), max_num_batched_tokens=16)
    names = "in_proj_qkv", "in_proj_z", "in_proj_qkv+in_proj_z", "q_proj"
    driver.verify(*(driver.ask(zoo.adapter(model, name), random_prompt(40)) for name in names))


def test_no_other_request_can_sample_an_adapters_tokens(zoo):
    driver, options = Local(zoo.model("llama")), {"temperature": 50.0, "repetition_penalty": 1.1}
    adapters = [zoo.adapter("llama", name) for name in ("added-saved", None, "shrunk")]
    driver.preload(*adapters)
    answers = [driver.ask(a, [5], 400, logprobs=999, seed=1, **options) for a in adapters]
    driver.verify(*answers)
    assert [len(answer.updates[-1].logprobs.top) for answer in answers] == [310, 301, 258]
    assert [max(a.tokens) >= size for a, size in zip(answers, (301, 301, 258), strict=True)] == [
        True,
        False,
        False,
    ]
    driver.verify(
        *(driver.ask(None, [5] * length, **options) for length in (1, 400))
    )  # in their seats


def test_an_activated_adapter_shares_the_base_models_prefix_up_to_its_invocation(zoo):
    driver, adapter = Local(zoo.model("llama")), zoo.adapter("llama", "activated")
    once = [*[3] * 40, *INVOCATION, *[4] * 40]
    cached = []
    for own, prompt in [
        (None, once),
        (adapter, once),
        (adapter, once),
        (adapter, once + INVOCATION),
        (adapter, [3] * 50),
    ]:
        driver.verify(answer := driver.ask(own, prompt))
        cached.append(answer.updates[0].cached_tokens)
    assert cached == [0, 32, 80, 80, 32]


@both_loops
def test_recurrent_state_resumes_only_from_a_snapshot(zoo, pipelined):
    driver, shared, cached = Local(zoo.model("qwen3.5"), pipelined=pipelined), random_prompt(70), []
    adapter = zoo.adapter("qwen3.5", "all-r3")
    for tail in (0, 0, 1, 2):
        driver.verify(answer := driver.ask(adapter, shared + random_prompt(30, tail)))
        cached.append(answer.updates[0].cached_tokens)
    assert cached == [0, 96, 0, 64]  # the third finds where prompts part, and the fourth gains


def test_a_vocabulary_wider_than_a_page(tmp_path):
    save_model(model := tmp_path / "model", "gemma3_text", **GEMMA, vocab_size=5003)
    driver = Local(model, cache_memory=16 << 20)
    assert driver.rank_plan.page_elements < 5003
    lora = save_adapter(tmp_path / "lora", model, target_modules=TABLES, use_dora=True)
    whole = save_adapter(
        tmp_path / "whole", model, target_modules=["q_proj"], modules_to_save=TABLES
    )
    driver.verify(*(driver.ask(a, [5002, 4000, 9], logprobs=5003) for a in (lora, whole, None)))


def test_the_prefix_cache_tells_versions_of_an_adapter_apart(zoo, tmp_path):
    driver, prompt, cached = Local(zoo.model("llama")), random_prompt(100), []
    for seed in (0, 0, 1):
        shutil.copytree(zoo.adapter("llama", "all-r3", seed), tmp_path, dirs_exist_ok=True)
        driver.verify(answer := driver.ask(tmp_path, prompt))
        cached.append(answer.updates[0].cached_tokens)
    assert cached == [0, 96, 0]


def test_the_prefix_cache_is_shared_within_a_step_and_split_by_salt(zoo):
    driver, prompt = Local(zoo.model("mistral")), random_prompt(64)
    answers = [driver.ask(None, prompt, cache_salt=salt) for salt in ("", "", "other")]
    driver.verify(*answers)
    assert [answer.updates[0].cached_tokens for answer in answers] == [0, 48, 0]
    driver.verify(again := driver.ask(None, prompt + answers[0].tokens + random_prompt(20)))
    assert again.updates[0].cached_tokens == 64


@both_loops
def test_a_wide_adapter_a_narrow_one_and_the_wide_one_again(zoo, pipelined):
    driver = room_for_one(zoo, "all-r24", kv_pages=3, pipelined=pipelined)
    for name in ("all-r24", "dora", "v-r1", "token-rows", "all-r24"):
        driver.verify(driver.ask(zoo.adapter("llama", name), random_prompt(30)))
    assert len(driver.scheduler.adapters.residents) == 1


def test_prompt_logprobs_in_chunks_of_seven(zoo):
    driver, prompt = Local(zoo.model("llama"), max_num_batched_tokens=7), random_prompt(45)
    adapters = [zoo.adapter("llama", "tables"), None]
    for _ in range(2):  # the second time, the prompt is cached and must be scored all the same
        driver.verify(*(driver.ask(a, prompt, prompt_logprobs=VOCABULARY) for a in adapters))


@both_loops
def test_unequal_requests_joining_and_leaving(zoo, pipelined):
    driver, answers = Local(zoo.model("qwen2"), max_num_batched_tokens=100, pipelined=pipelined), []
    for name, length, tokens in [
        ("all-r3", 1, 30),
        ("k-up", 127, 3),
        (None, 129, 12),
        ("all-r3", 16, 1),
    ]:
        answers.append(
            driver.ask(zoo.adapter("qwen2", name), random_prompt(length), tokens, prompt_logprobs=3)
        )
        for _ in range(3):
            driver.step()
    driver.verify(*answers)


def test_a_second_adapter_arrives_during_a_chunked_prompt(zoo):
    driver = room_for_one(zoo, "all-r24", kv_pages=12, max_num_batched_tokens=16)
    a, b = (zoo.adapter("llama", "all-r24", seed) for seed in (0, 1))
    driver.preload(a)
    long = driver.ask(a, random_prompt(150))
    for _ in range(4):
        driver.step()
    assert not long.updates
    driver.verify(long, driver.ask(b, random_prompt(10)))


def test_endless_requests_on_one_adapter_do_not_starve_another(zoo):
    driver = room_for_one(zoo, "all-r24", kv_pages=12)
    a, b = (describe(zoo.adapter("llama", "all-r24", seed), driver.rank_plan) for seed in (0, 1))
    driver.preload(a)
    driver.ask(a, [5], 10)
    lone = driver.ask(b, random_prompt(10), 2)
    for step in range(200):
        if step % 2:
            driver.ask(a, [5], 10)
        driver.step()
        if lone.request.adapter.digest in driver.scheduler.adapters.residents:
            break
    else:
        pytest.fail("the lone request never got its turn")
    driver.verify(lone)


@both_loops
def test_aborts_free_everything(zoo, pipelined):
    driver = room_for_one(zoo, "all-r24", kv_pages=12, max_num_seqs=4, pipelined=pipelined)
    a, b = (zoo.adapter("llama", "all-r24", seed) for seed in (0, 1))
    answers = [driver.ask(a, random_prompt(20), 100) for _ in range(8)]
    while not answers[3].updates:
        driver.step()
    assert (driver.scheduler.stats().running, driver.scheduler.stats().waiting) == (4, 4)
    for answer in answers:
        driver.scheduler.abort(answer.request.id)
    stats = driver.scheduler.stats()
    assert (stats.running, stats.waiting, stats.kv_pages) == (0, 0, 0)
    driver.verify(driver.ask(b, random_prompt(20)))


@both_loops
@pytest.mark.parametrize(("model", "few"), [("llama", 14), ("qwen3.5", 40)])
def test_preemption_changes_no_answer(zoo, model, few, pipelined):
    def answers(pages):
        driver = Local(zoo.model(model), cache_memory=pages * 4096, pipelined=pipelined)
        adapters = [None, zoo.adapter(model, "v-r1")] * 3
        options = {"temperature": 1.0, "frequency_penalty": 0.5, "prompt_logprobs": 2}
        asked = [
            driver.ask(a, random_prompt(20, i), 50, seed=i, **options)
            for i, a in enumerate(adapters)
        ]
        driver.verify(*asked)
        return [answer.tokens for answer in asked], driver.scheduler.stats().preemptions

    (cramped, preemptions), (roomy, none) = answers(few), answers(200)
    assert (preemptions > 0, none) == (True, 0)
    assert cramped == roomy


def test_adapters_several_times_the_arena_are_all_served_within_its_bytes(zoo):
    limit, host_limit = 300_000, 250_000
    driver = Local(zoo.model("llama"), cache_memory=limit, host_cache_memory=host_limit)
    adapters = [
        describe(zoo.adapter("llama", "all-r24", seed), driver.rank_plan) for seed in range(10)
    ]
    assert sum(adapter.pages for adapter in adapters) * driver.rank_plan.page_bytes > 4 * limit
    driver.verify(*(driver.ask(adapter, random_prompt(20)) for adapter in adapters * 2))
    runner, loader = driver.runner, driver.engine.worker.loader
    assert limit - driver.rank_plan.page_bytes < runner.arena.untyped_storage().nbytes() <= limit
    assert 0 < loader.host_cache.size <= host_limit


def test_an_evicted_adapter_returns_from_the_host_tier(zoo, tmp_path):
    driver = room_for_one(zoo, "all-r24", kv_pages=3)
    original = describe(zoo.adapter("llama", "all-r24"), driver.rank_plan)
    driver.preload(original)
    driver.preload(zoo.adapter("llama", "all-r24", 1))
    assert original.digest not in driver.scheduler.adapters.residents
    answer = driver.ask(replace(original, folder=str(tmp_path / "gone")), random_prompt(9))
    answer.request = replace(answer.request, adapter=original)
    driver.verify(answer)


def test_a_slow_load_stalls_nobody_else(zoo, monkeypatch):
    slow, gate, read = zoo.adapter("llama", "o"), threading.Event(), adapter_loader.open_tensors

    def gated(folder, *arguments, **options):
        assert folder != slow or gate.wait(60)
        return read(folder, *arguments, **options)

    monkeypatch.setattr(adapter_loader, "open_tensors", gated)
    driver = Local(zoo.model("llama"), max_num_seqs=2)
    waiting, *_ = (driver.ask(slow, random_prompt(5)) for _ in range(30))  # more than the seats
    driver.verify(driver.ask(zoo.adapter("llama", "q"), random_prompt(5)), driver.ask(None, [3]))
    assert not waiting.updates
    gate.set()
    driver.verify(waiting)


def test_prompts_on_a_cold_adapter_compute_their_common_prefix_once(zoo):
    driver, prefix = Local(zoo.model("llama")), random_prompt(160)
    answers = [driver.ask(zoo.adapter("llama", "o"), [*prefix, 2 + i], 1) for i in range(16)]
    driver.verify(*answers)
    assert sorted(answer.updates[0].cached_tokens for answer in answers) == [0] + [160] * 15


def test_a_failed_load_fails_its_own_requests_alone(zoo, tmp_path):
    with parallel(zoo.model("llama"), 2) as driver:
        good = describe(zoo.adapter("llama", "o"), driver.rank_plan)
        other = driver.ask(None, random_prompt(5), 40)
        (lost,) = driver.finish(driver.ask(replace(good, folder=str(tmp_path / "gone")), [3]))
        assert lost.finish == "error"
        assert "damaged; load the adapter again" in lost.updates[-1].error
        driver.verify(other, driver.ask(good, [3]))


def scaled(source, folder, **gains):
    shutil.copytree(source, folder)
    tensors = load_file(folder / WEIGHTS)
    save_file({key: t * gains[key.split(".")[-2]] for key, t in tensors.items()}, folder / WEIGHTS)
    return folder


def test_factors_beyond_the_range_of_float16_keep_their_precision(zoo, tmp_path):
    adapter = scaled(zoo.adapter("llama", "all-r3"), tmp_path / "a", lora_A=1e8, lora_B=1e-8)
    driver = Local(zoo.model("llama"), dtype="float16")
    (answer,) = driver.finish(driver.ask(adapter, random_prompt(20)))
    assert driver.errors(answer).mean() < 0.005


def test_one_rank_component_far_from_the_others_keeps_its_precision(zoo, tmp_path):
    adapter = shutil.copytree(zoo.adapter("llama", "all-r3"), tmp_path / "a")
    for key, tensor in (tensors := load_file(adapter / WEIGHTS)).items():
        (tensor[1] if "lora_A" in key else tensor[:, 1]).mul_(2.0 ** (-24 if "_A" in key else 24))
    save_file(tensors, adapter / WEIGHTS)
    driver = Local(zoo.model("llama"), dtype="auto")
    (answer,) = driver.finish(driver.ask(adapter, random_prompt(20)))
    assert driver.errors(answer).mean() < 0.005


def test_an_adapter_that_overflows_fails_its_own_request_alone(zoo, tmp_path):
    adapter = scaled(zoo.adapter("llama", "all-r3"), tmp_path / "a", lora_A=1e25, lora_B=1e25)
    driver = Local(zoo.model("llama"))
    other = driver.ask(None, random_prompt(20), 30)
    (broken,) = driver.finish(driver.ask(adapter, random_prompt(20), temperature=1.0, top_p=0.5))
    assert "overflowed" in broken.updates[-1].error
    pool, capacity = driver.scheduler.pages, driver.scheduler.capacity
    hits = [find_prefix(pool, Sequence(one.request, 0, 0), capacity) for one in (broken, other)]
    assert [hit.tokens for hit in hits] == [0, 16]
    driver.verify(other, driver.ask(None, random_prompt(21)))


@pytest.mark.parametrize(("dtype", "gain"), [("float16", 1e4), ("float32", 1e25)])
def test_keys_that_overflow_alone_fail_the_request_too(zoo, tmp_path, dtype, gain):
    save_adapter(tmp_path / "k", zoo.model("llama"), 0, r=2, target_modules=["k_proj"])
    adapter = scaled(tmp_path / "k", tmp_path / "a", lora_A=gain, lora_B=gain)
    driver = Local(zoo.model("llama"), dtype=dtype)
    (broken,) = driver.finish(driver.ask(adapter, random_prompt(20)))
    assert "overflowed" in broken.updates[-1].error


def test_a_request_that_can_never_fit_ends_at_once(zoo):
    driver = Local(zoo.model("llama"), max_model_len=32)
    (answer,) = driver.finish(driver.ask(None, random_prompt(30), 3))
    assert "at most 32 tokens" in answer.updates[-1].error
    driver.verify(driver.ask(None, random_prompt(30), 2))
