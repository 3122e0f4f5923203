"""The promise: in float32, every log-probability is transformers + PEFT's."""

import random

import pytest
import torch

from tests.harness import Local, parallel
from tests.tiny import (
    ADAPTERS,
    EXAMPLES,
    FAMILIES,
    MODELS,
    SMOLLM,
    TOLERANCE,
    VOCABULARY,
    random_prompt,
    reference_logprobs,
    save_adapter,
    save_model,
)

MIX = [None, "all-r3", "v-r1", "all-r24", "patterns", "r512"]


def ask_mix(driver, zoo, model, names=MIX):
    return [
        driver.ask(zoo.adapter(model, name), random_prompt(23 + 9 * i), prompt_logprobs=VOCABULARY)
        for i, name in enumerate(names)
    ]


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_adapter_moves_the_answer_far_more_than_the_tolerance(zoo, name):
    tokens, model = random_prompt(30), zoo.model("llama")
    adapted = reference_logprobs(model, zoo.adapter("llama", name), tokens)
    assert (adapted - reference_logprobs(model, None, tokens)).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("model", MODELS)
def test_every_adapter_in_one_batch(zoo, model):
    names = [None, *ADAPTERS] if model in FAMILIES else [None, "all-r3"]
    driver = Local(zoo.model(model), max_num_batched_tokens=2048)
    driver.preload(*(zoo.adapter(model, name) for name in names))
    driver.verify(*ask_mix(driver, zoo, model, names))
    assert driver.scheduler.stats().batch_adapters == len(names)


@pytest.mark.parametrize("fully_sharded", [False, True], ids=["default", "fully-sharded"])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("model", FAMILIES)
def test_tensor_parallel(zoo, model, size, fully_sharded):
    options = {"fully_sharded_loras": fully_sharded, "max_num_batched_tokens": 50}
    with parallel(zoo.model(model), size, **options) as driver:
        driver.verify(*ask_mix(driver, zoo, model))


def test_fully_sharded_on_one_rank(zoo):
    driver = Local(zoo.model("llama"), fully_sharded_loras=True)
    driver.verify(*ask_mix(driver, zoo, "llama"))


def test_pipelined_tensor_parallel(zoo):
    with parallel(zoo.model("qwen3"), 2, pipelined=True, fully_sharded_loras=True) as driver:
        driver.verify(*ask_mix(driver, zoo, "qwen3"))


def test_through_the_plain_torch_twins(zoo):
    driver = Local(zoo.model("qwen3"), kernels="reference")
    driver.verify(*ask_mix(driver, zoo, "qwen3"))


@pytest.mark.interpreted
@pytest.mark.parametrize("model", ["mistral", "qwen3"])
def test_through_the_triton_kernels(zoo, model):
    driver = Local(zoo.model(model), kernels="gpu", pipelined=True, max_num_batched_tokens=40)
    adapters = [zoo.adapter(model, name) for name in (None, "all-r3", "k-up")]
    driver.preload(*adapters)
    driver.verify(*(driver.ask(a, random_prompt(11 + 7 * i), 3) for i, a in enumerate(adapters)))


@pytest.mark.parametrize("seed", range(8))
def test_random_geometry_targets_and_ranks(tmp_path, seed):
    draw = random.Random(seed)
    kv_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 2, 5, 7])
    geometry = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * group,
        "head_dim": draw.choice([4, 10, 16, 24]),
        "hidden_size": kv_heads * group * draw.randint(9, 14),
        "intermediate_size": draw.randint(5, 300),
        "num_hidden_layers": draw.randint(1, 3),
    }
    save_model(tmp_path / "model", draw.choice(FAMILIES), **geometry)
    names = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    driver = Local(tmp_path / "model", max_num_batched_tokens=draw.randint(5, 70))
    answers = []
    for index in range(3):
        targets, rank = draw.sample(names, draw.randint(1, 7)), draw.randint(1, 70)
        adapter = save_adapter(
            tmp_path / str(index), tmp_path / "model", r=rank, target_modules=targets
        )
        answers.append(driver.ask(adapter, random_prompt(draw.randint(1, 80))))
    driver.verify(*answers)


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.005), ("bfloat16", 0.04)])
def test_16_bit_storage_stays_close(zoo, dtype, bound):
    driver = Local(zoo.model("qwen3"), dtype=dtype)
    for answer in driver.finish(*ask_mix(driver, zoo, "qwen3")):
        assert driver.errors(answer).mean() < bound


@pytest.mark.parametrize(
    ("dtype", "summary", "bound"), [("float32", torch.max, TOLERANCE), ("auto", torch.mean, 0.05)]
)
def test_smollm_with_the_example_adapters(dtype, summary, bound):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        messages, add_generation_prompt=True
    )
    driver = Local(SMOLLM, dtype=dtype, cache_memory=64 << 20)
    adapters = [None, *(EXAMPLES / name for name in ("emoji", "json", "pirate"))]
    answers = [driver.ask(a, prompt.input_ids, 16, logprobs=5, prompt_logprobs=5) for a in adapters]
    for answer in driver.finish(*answers):
        assert summary(driver.errors(answer, best_only=True)) < bound
    assert len({answer.tokens[0] for answer in answers}) == len(answers)
