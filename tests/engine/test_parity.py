"""The promise: in float32, every log-probability is transformers + PEFT's."""

import random
from contextlib import nullcontext
from itertools import product

import pytest
import torch

from tests.adapter_configs import ADAPTERS, ADAPTERS_BY_FAMILY, INVOCATION, TYPES
from tests.harness import Local, parallel
from tests.model_configs import FAMILIES, MODELS, MORE_FAMILIES, VOCABULARY
from tests.tiny import (
    EXAMPLES,
    SMOLLM,
    TOLERANCE,
    random_prompt,
    reference_model,
    save_adapter,
    save_model,
)

MIX = [None, "all-r3", "v-r1", "all-r24", "patterns", "r512"]
MIX_OF_TYPES = ["dora", "lora-bias", "added-lora", "saved", "token-rows", "activated"]


def plain_adapters(model):
    """Those that this family has the modules for."""
    if model not in FAMILIES:
        return ["all-r3"]
    own = ADAPTERS_BY_FAMILY.get(model)
    return [*own, "all-r3", "all-r24", "o"] if own else list(ADAPTERS)


def prompt_for(name, length):
    """It holds the adapter's trained and added tokens, and its invocation twice."""
    size = TYPES.get(name, {}).get("vocabulary", VOCABULARY)
    prompt = [token % size for token in random_prompt(length)]
    return [*prompt[:3], *INVOCATION, size - 1, *prompt[3:-5], *INVOCATION, *prompt[-5:]]


def ask_mix(driver, zoo, model, names=MIX):
    everything = {"logprobs": 999, "prompt_logprobs": 999}
    return [
        driver.ask(zoo.adapter(model, name), prompt_for(name, 18 + 9 * (i % 7)), **everything)
        for i, name in enumerate(names)
    ]


@pytest.mark.parametrize("model", [name for name in MODELS if name not in MORE_FAMILIES])
def test_every_adapter_type_in_one_batch(zoo, model):
    types = TYPES if model in FAMILIES else MIX_OF_TYPES if "vision" in model else []
    names = [None, *plain_adapters(model), *types]
    driver = Local(
        zoo.model(model), max_num_batched_tokens=2048, max_num_seqs=32, cache_memory=16 << 20
    )
    driver.preload(*(zoo.adapter(model, name) for name in names))
    answers = ask_mix(driver, zoo, model, names)
    driver.step()
    assert driver.scheduler.stats().batch_adapters == len(names)
    driver.finish(*answers)
    errors = {
        name: driver.errors(answer).max() for name, answer in zip(names, answers, strict=True)
    }
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}

    # No adapter passes by doing nothing: each moves the answer far more than the tolerance.
    tokens = prompt_for("shrunk", 20)
    base, *adapted = driver.finish(
        *(driver.ask(zoo.adapter(model, n), tokens, 1, logprobs=999) for n in names)
    )
    before = dict(base.updates[0].logprobs.top)
    for name, answer in zip(names[1:], adapted, strict=True):
        moves = [
            abs(value - before.get(token, value)) for token, value in answer.updates[0].logprobs.top
        ]
        assert max(moves) > 20 * TOLERANCE, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size", "fully_sharded"),
    [
        *product(FAMILIES[:4], [2, 4], [False, True]),
        *product(FAMILIES[4:], [2], [False]),
        *product(FAMILIES[4:], [4], [True]),
    ],
)
def test_tensor_parallel(zoo, model, size, fully_sharded):
    names = [None, *plain_adapters(model)] if model in ADAPTERS_BY_FAMILY else MIX
    if (size == 4) == fully_sharded:  # once in each mode
        names = [*names, *(TYPES if model in ("qwen2", "qwen3") else MIX_OF_TYPES)]
    options = {"fully_sharded_loras": fully_sharded, "max_num_batched_tokens": 50}
    with parallel(zoo.model(model), size, max_num_seqs=32, **options) as driver:
        driver.verify(*ask_mix(driver, zoo, model, names))


@pytest.mark.parametrize("model", FAMILIES[3:])
def test_the_bucketed_path_as_the_mix_changes(zoo, model):
    driver = Local(zoo.model(model), pipelined=True, max_num_batched_tokens=40)
    for names in (["all-r3", None, "dora"], [None, None, None], ["saved", "activated", "all-r24"]):
        driver.verify(*ask_mix(driver, zoo, model, names))


def test_fully_sharded_on_one_rank(zoo):
    driver = Local(zoo.model("llama"), fully_sharded_loras=True)
    driver.verify(*ask_mix(driver, zoo, "llama"))


def test_pipelined_tensor_parallel(zoo):
    with parallel(zoo.model("qwen3"), 2, pipelined=True, fully_sharded_loras=True) as driver:
        driver.verify(*ask_mix(driver, zoo, "qwen3"))


@pytest.mark.parametrize("model", ["gemma3", "qwen3-moe", "qwen3.5"])
def test_through_the_plain_torch_twins(zoo, model):
    driver = Local(zoo.model(model), kernels="reference", max_num_batched_tokens=40)
    driver.verify(*ask_mix(driver, zoo, model, [None, "all-r3", "dora", "saved"]))


@pytest.mark.interpreted
@pytest.mark.parametrize("model", ["gemma3", "qwen3-moe", "qwen3.5"])
def test_through_the_triton_kernels(zoo, model):
    driver = Local(zoo.model(model), kernels="gpu", max_num_batched_tokens=40)
    adapters = [zoo.adapter(model, name) for name in ("all-r3", "saved")]
    driver.verify(*(driver.ask(a, random_prompt(3 + 11 * i), 2) for i, a in enumerate(adapters)))


@pytest.mark.interpreted
def test_through_the_triton_kernels_in_bfloat16(zoo):
    driver = Local(zoo.model("qwen3"), kernels="gpu", dtype="bfloat16")
    (answer,) = driver.finish(driver.ask(zoo.adapter("qwen3", "all-r3"), random_prompt(14), 2))
    assert driver.errors(answer).mean() < 0.15  # the bound of the same test on a GPU


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_geometry_targets_ranks_and_group_size(tmp_path, seed):
    draw, (kind, fields) = random.Random(seed), MODELS[FAMILIES[seed % len(FAMILIES)]]
    size = draw.choice([1, 1, 1, 2, 3])
    kv_heads = draw.choice([1, size, 2 * size])
    heads = max(kv_heads, size) * draw.choice([1, 2, 5])
    width = draw.choice([8, 16, 24])
    geometry = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": heads,
        "head_dim": width,
        "hidden_size": heads * (width if kind == "phi3" else draw.randint(9, 14)),
        "intermediate_size": size * draw.randint(5, 150),
        "initializer_range": 0.1,
    }
    save_model(model := tmp_path / "model", kind, **fields | geometry | for_size(kind, size, draw))
    linear = [
        n for n, m in reference_model(model).named_modules() if isinstance(m, torch.nn.Linear)
    ]
    linear = [name for name in linear if not (kind == "qwen3_moe" and "mlp" in name)]
    options = {
        "max_num_batched_tokens": draw.randint(5, 70),
        "fully_sharded_loras": draw.random() < 0.5,
    }
    with (
        parallel(model, size, **options)
        if size > 1
        else nullcontext(Local(model, **options)) as driver
    ):
        answers = []
        for index, extra in enumerate([{}, {"use_dora": True}, {"target_modules": "all-linear"}]):
            lora = {
                "r": draw.randint(1, 70),
                "target_modules": draw.sample(linear, draw.randint(1, 7)),
            }
            adapter = save_adapter(tmp_path / str(index), model, **lora | extra)
            answers.append(driver.ask(adapter, random_prompt(draw.randint(1, 80))))
        driver.verify(*answers)


def for_size(kind, size, draw):
    """The geometry that only some families have."""
    if kind == "qwen3_moe":
        return {
            "moe_intermediate_size": size * draw.randint(3, 20),
            "num_experts": draw.randint(2, 9),
        }
    if kind == "qwen3_5_text":
        return {"linear_num_key_heads": size, "linear_num_value_heads": size * draw.randint(1, 3)}
    return {}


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
