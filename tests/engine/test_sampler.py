"""Sampling, against transformers' logits processors and OpenAI's published formulas."""

from dataclasses import replace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.harness import Local
from tests.tiny import random_prompt, reference_logprobs, reference_model
from worker.backend import Backend
from worker.config import EngineConfig
from worker.messages import SamplingParams
from worker.runner.sampler import Sampler, SampleRow
from worker.scheduler.step import NewSequence

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT, OUTPUT = [3, 4, 4], [5, 6, 6, 6]
LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(1)) * 1.5


def frequencies(device, draws=20_000, **fields):
    backend = Backend.choose(EngineConfig("", device, kernels="reference"), torch.float32)
    history = backend.upload([[9] * 9, [*PROMPT, *OUTPUT, 7, 7]])  # the sevens are stale
    samplings = (
        SamplingParams(seed=seed, **{"temperature": 1.0} | fields) for seed in range(draws)
    )
    rows = [
        SampleRow(NewSequence(1, -1, [], len(PROMPT), s), len(PROMPT + OUTPUT)) for s in samplings
    ]
    tokens = Sampler(backend, history)(LOGITS.repeat(draws, 1).to(device), rows)
    return tokens.cpu().bincount(minlength=len(LOGITS)) / draws


def openai_penalties(frequency, presence):
    counts = torch.tensor(OUTPUT).bincount(minlength=len(LOGITS))
    return lambda _, logits: logits - counts * frequency - (counts > 0) * presence


def bias(values):
    return lambda _, logits: logits + torch.tensor([values.get(i, 0) for i in range(len(LOGITS))])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fields", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 10**12}, []),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2.0, "top_k": 12, "top_p": 0.6, "min_p": 0.1},
            [
                TemperatureLogitsWarper(2.0),
                TopKLogitsWarper(12),
                TopPLogitsWarper(0.6),
                MinPLogitsWarper(0.1),
            ],
        ),
        ({"repetition_penalty": 0.2}, [RepetitionPenaltyLogitsProcessor(0.2)]),
        ({"frequency_penalty": -1.0, "presence_penalty": -1.5}, [openai_penalties(-1.0, -1.5)]),
        ({"logit_bias": {2: 3.0, 0: -100.0}}, [bias({2: 3.0, 0: -100.0})]),
        ({"min_tokens": 5, "stop_tokens": {0, 1}}, [bias({0: -torch.inf, 1: -torch.inf})]),
        ({"min_tokens": 4, "stop_tokens": {0, 1}}, []),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_distribution(device, fields, processors):
    logits = LOGITS[None].clone()
    for processor in processors:
        logits = processor(torch.tensor([PROMPT + OUTPUT]), logits)
    expected, found = logits[0].softmax(0), frequencies(device, **fields)
    assert not found[expected == 0].any()
    assert (
        (found - expected).abs() <= 4.5 * (expected * (1 - expected) / 20_000).sqrt() + 1e-4
    ).all()


@pytest.mark.parametrize("pipelined", [False, True])
def test_greedy_with_repetition_penalty_is_what_generate_gives(zoo, pipelined):
    model, adapter, prompt = zoo.model("llama"), zoo.adapter("llama", "all-r3"), random_prompt(12)
    driver = Local(model, pipelined=pipelined)
    options = {"repetition_penalty": 1.8, "min_tokens": 40, "stop_tokens": frozenset([1])}
    driver.verify(answer := driver.ask(adapter, prompt, 40, **options))
    expected = reference_model(model, adapter).generate(
        torch.tensor([prompt]),
        max_new_tokens=40,
        min_new_tokens=40,
        repetition_penalty=1.8,
        do_sample=False,
    )
    assert prompt + answer.tokens == expected[0].tolist()
    ranks = reference_logprobs(model, adapter, expected[0].tolist())[-40:].argsort(descending=True)
    assert [ranks[i, u.logprobs.rank - 1] for i, u in enumerate(answer.updates)] == answer.tokens


def test_a_seed_gives_the_same_tokens_alone_and_in_any_batch(zoo):
    driver, prompt = Local(zoo.model("llama")), random_prompt(12)
    (alone,) = driver.finish(driver.ask(None, prompt, 30, temperature=1.0, top_p=0.9, seed=7))
    others = [driver.ask(None, prompt, 30, temperature=1.0, top_k=k, seed=k) for k in range(3)]
    others.append(driver.ask(None, prompt, 30, presence_penalty=1.0))
    together = driver.ask(None, prompt, 30, temperature=1.0, top_p=0.9, seed=7)
    driver.verify(together, *others)
    assert together.tokens == alone.tokens
    assert all(other.tokens != alone.tokens for other in others)


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_stop_token_is_the_last(zoo, pipelined):
    driver, prompt = Local(zoo.model("llama"), pipelined=pipelined), random_prompt(12)
    (free,) = driver.finish(driver.ask(None, prompt, 20))
    (stopped,) = driver.finish(
        driver.ask(None, prompt, 20, stop_tokens=frozenset([free.tokens[5]]))
    )
    driver.verify(driver.ask(None, [4]))
    assert stopped.finish == "stop"
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[5]) + 1]


def drawn(logits, samplings):
    backend = Backend.choose(EngineConfig("", kernels="reference"), torch.float32)
    rows = [SampleRow(NewSequence(0, -1, [], 1, sampling), 1) for sampling in samplings]
    return Sampler(backend, backend.upload([[2, 2]]))(logits.repeat(len(rows), 1), rows)


def test_top_p_keeps_no_more_tied_tokens_than_transformers_does():
    logits = torch.tensor([[1.0, 3, 1, 1, 1, 1, 1, 1, 0, 0]])
    kept = TopPLogitsWarper(0.7)(None, logits).isfinite().sum()
    tokens = drawn(logits, [SamplingParams(temperature=1, top_p=0.7, seed=n) for n in range(999)])
    assert len(tokens.unique()) == kept == 5


@pytest.mark.parametrize("top_k", [1, 20, 63, 64, 700, 4999])
def test_top_k_on_a_large_vocabulary_draws_what_the_whole_row_would(top_k):
    torch.manual_seed(top_k)
    logits = torch.randn(1, 5000).bfloat16().float()  # so that some tie with the k-th
    plain = [SamplingParams(temperature=1, top_p=0.95, seed=seed) for seed in range(300)]
    expected = drawn(TopKLogitsWarper(top_k)(None, logits), plain)
    assert torch.equal(drawn(logits, [replace(own, top_k=top_k) for own in plain]), expected)


def test_sampling_a_few_rows_at_a_time_changes_no_token_or_logprob(zoo, monkeypatch):
    def answers():
        driver = Local(zoo.model("llama"))
        options = [{"top_k": n % 3, "presence_penalty": n % 2, "seed": n} for n in range(7)]
        asked = [driver.ask(None, [n + 3], temperature=1, **o) for n, o in enumerate(options)]
        driver.verify(*asked)
        return [answer.tokens for answer in asked]

    whole = answers()
    monkeypatch.setattr("worker.runner.sampler.VALUES_AT_ONCE", 700)
    assert answers() == whole
