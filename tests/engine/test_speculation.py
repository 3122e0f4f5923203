"""Drafts change no token, and are made only where they pay."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.fake_ranks import noisy_oracle
from tests.harness import Local, parallel
from tests.tiny import random_prompt
from worker.messages import (
    Adapter,
    Capacity,
    Request,
    ResetPrefixCache,
    SamplingParams,
    SpeculationCosts,
)
from worker.scheduler import drafter, suffix_index
from worker.scheduler.drafter import Drafter, Histories
from worker.scheduler.scheduler import Scheduler
from worker.scheduler.step import NOT_FINITE, ModelRunnerOutput
from worker.scheduler.suffix_index import BOUNDARY, CONTEXTS, SuffixIndex, as_text

SAMPLINGS = [
    {},
    {"temperature": 1.0, "seed": 5, "top_p": 0.9, "stop_tokens": frozenset(range(20, 26))},
    {"temperature": 0.7, "seed": 6, "top_k": 20, "repetition_penalty": 1.3, "min_tokens": 9},
    {"frequency_penalty": 0.8, "presence_penalty": 0.4, "logit_bias": {7: 3.0}},
]


def ask_each_sampling(driver, adapter):
    prompts = (random_prompt(20 + 31 * (i % 4), seed=i) for i in range(len(SAMPLINGS)))
    return driver.finish(*(
        driver.ask(adapter if i % 2 == 0 else None, prompt, 40, **sampling)
        for i, (prompt, sampling) in enumerate(zip(prompts, SAMPLINGS, strict=True))
    ))  # fmt: skip


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("llama", {}),
        ("llama", {"pipelined": True}),
        ("gemma3", {"pipelined": True}),  # a sliding window
        ("phi3-longrope", {}),  # whose frequencies change within one of the answers
        ("deepseek-v3", {}),
        ("qwen3.5", {}),
        ("granite4", {"pipelined": True}),
        pytest.param("llama", {"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param("qwen3.5", {"device": "cuda"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_right_and_wrong_drafts_change_no_token(zoo, monkeypatch, model, settings):
    adapter = zoo.adapter(model, "all-r3")
    plain = ask_each_sampling(Local(zoo.model(model), speculation="off", **settings), adapter)
    truth = {tuple(answer.request.prompt): answer.tokens for answer in plain}
    oracle = noisy_oracle(lambda request: truth[tuple(request.prompt)], random.Random(0))
    monkeypatch.setattr(Drafter, "propose", oracle)
    driver = Local(zoo.model(model), **settings)
    driver.scheduler.speculator._costs = SpeculationCosts(50, driver.config.max_decode_rows)
    answers = ask_each_sampling(driver, adapter)
    assert [(a.tokens, a.finish) for a in answers] == [(a.tokens, a.finish) for a in plain]
    drafted, accepted = driver.scheduler.stats().drafts
    assert drafted - 10 > accepted > 30
    if model != "phi3-longrope":  # for which one pass of transformers is no reference
        driver.verify(*answers)


def test_drafts_reach_every_rank(zoo):
    adapter, prompt = zoo.adapter("qwen3.5", "all-r3"), random_prompt(20)
    with parallel(zoo.model("qwen3.5"), 2) as driver:
        (first,) = driver.finish(driver.ask(adapter, prompt, 40))
        again, steps = driver.ask(adapter, prompt, 40), 0
        while not again.finish:
            driver.step()
            steps += 1
    assert again.tokens == first.tokens
    assert steps < 20
    driver.verify(again)


def test_a_step_with_drafts_replays_a_decode_graph(zoo, monkeypatch):
    driver, found = Local(zoo.model("llama"), pipelined=True, max_num_seqs=1), []
    driver.finish(driver.ask(None, prompt := random_prompt(20), 60))
    find = driver.runner.graphs.find
    monkeypatch.setattr(
        driver.runner.graphs, "find", lambda rows: found.append(find(rows)) or found[-1]
    )
    driver.verify(driver.ask(None, prompt, 60))
    assert max(padded.rows for padded in found[1:]) >= 8
    assert not any(len(padded.batch.metadata[0].prefill_tiles) for padded in found[1:])


def test_only_requests_that_share_prefixes_share_drafts(zoo):
    driver, prompt = Local(zoo.model("llama")), random_prompt(20)
    sampling = SamplingParams(50, temperature=5, seed=1)  # too random to repeat itself

    def accepted(**fields):
        before = driver.scheduler.stats().drafts.accepted
        driver.send(replace(Request("0", prompt, None, sampling), **fields))
        while driver.scheduler.sequences:
            driver.receive()
        return driver.scheduler.stats().drafts.accepted - before

    adapter = driver.finish(driver.ask(zoo.adapter("llama", "q"), [2], 1))[0].request.adapter
    for owner in {}, {"tenant": "north"}, {"cache_salt": "a"}, {"adapter": adapter}:
        assert accepted(**owner) == 0
        assert accepted(**owner) > 35
    assert driver.scheduler.stats().adapter_drafts.keys() == {adapter.digest}
    driver.engine.handle(ResetPrefixCache())
    assert accepted() == 0


def run(requests, outputs, costs):
    """Run requests on a model that gives `outputs`, by id. Returns the steps and the counts."""
    scheduler, steps = Scheduler(Capacity(9000, 1, 2000), 64, 1, 4096, 0, costs), 0
    for request in requests:
        scheduler.add(request)
    while scheduler.sequences:
        results, steps = ModelRunnerOutput(), steps + 1
        chunks, running = scheduler.schedule().chunks, {s.req_index: s for s in scheduler.running}
        for chunk in (chunk for chunk in chunks if chunk.samples):
            request = running[chunk.req_index].request
            end = chunk.start + chunk.rows - len(request.prompt)
            first, *rest = outputs[request.id][end - len(chunk.draft) : end + 1]
            results.tokens[chunk.req_index] = first
            results.after_draft[chunk.req_index] = [(token, None) for token in rest]
        scheduler.complete(results)
    return steps, scheduler.stats().drafts


def copying(streams, error_rate, costs):
    """Each stream copies its prompt of 300 tokens, and changes some."""
    draw = random.Random(0)
    prompts = {str(i): draw.choices(range(5000), k=300) for i in range(streams)}
    outputs = {
        name: [draw.randrange(5000) if draw.random() < error_rate else own for own in prompt]
        for name, prompt in prompts.items()
    }
    requests = [Request(name, own, None, SamplingParams(300)) for name, own in prompts.items()]
    return run(requests, outputs, costs)


@pytest.mark.parametrize("overhead", [0, 0.25])
@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize("error_rate", [0.02, 0.3, 1])
def test_drafts_never_cost_more_than_they_save(streams, error_rate, overhead):
    steps, drafts = copying(streams, error_rate, SpeculationCosts(12, 256, overhead))
    rows = 300 * streams + drafts.drafted - drafts.accepted
    speed_up = 300 * (12 + streams) / (12 * steps + rows)
    assert speed_up > (3.5 if (streams, error_rate) == (1, 0.02) else 0.98)


def test_a_larger_batch_gets_shorter_drafts():
    wasted = []
    for streams in 1, 8, 32:
        _, drafts = copying(streams, 0.05, SpeculationCosts(12, 256))
        wasted.append(1 - drafts.accepted / drafts.drafted)
    assert wasted == sorted(wasted, reverse=True)


def test_an_overflow_in_a_draft_is_left_to_plain_decoding():
    scheduler = Scheduler(Capacity(10, 1, 100), 1, 1, 100, 0, SpeculationCosts(12, 64))
    scheduler.add(Request("loop", [1] * 20, None, SamplingParams(5)))
    tokens, drafts = [], 0
    while scheduler.sequences:
        (chunk,) = scheduler.schedule().chunks
        drafts += bool(chunk.draft)
        results = ModelRunnerOutput({0: NOT_FINITE if chunk.draft else 1})
        results.after_draft[0] = [(NOT_FINITE, None)] * len(chunk.draft)
        tokens += [output.token for output in scheduler.complete(results)]
    assert (tokens, drafts) == ([1] * 5, 1)


def test_the_suffix_index_agrees_with_a_search_of_its_text(monkeypatch):
    monkeypatch.setattr(suffix_index, "MAX_TOKENS", 400)
    draw, index, majorities = random.Random(0), SuffixIndex(), 0
    tokens = [0, 1, 0xD800, 262_143]  # with a surrogate, and the end of a large vocabulary
    for _ in range(300):
        index.add(as_text(draw.choices(tokens, [8, 3, 1, 1], k=draw.randint(1, 60))))
        assert len(index) <= 400
        text, output = index._text, as_text(draw.choices(tokens, k=draw.randint(1, 20)))

        def followers(pattern, text=text):
            starts = (at for at in range(len(text) - 1) if text.startswith(pattern, at))
            return Counter(text[at + len(pattern)] for at in starts)

        suffixes = ((BOUNDARY + output[-16:])[-length:] for length in CONTEXTS)
        pattern = max((own for own in suffixes if own in text), key=len, default="")
        for guess in index.continuation(output):
            counts = followers(pattern)
            assert guess[1:] == (len(pattern), counts[chr(guess.token)] / (counts.total() + 1))
            best, count = counts.most_common(1)[0]
            majorities += 2 * count > counts.total()
            assert 2 * count <= counts.total() or best == chr(guess.token)
            pattern += chr(guess.token)
    assert majorities > 1000


def test_histories_are_bounded_and_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(drafter, "MAX_HISTORIES", 20)
    monkeypatch.setattr(drafter, "MAX_HISTORY_TOKENS", 1000)
    histories = Histories()
    busy, *others = (Request("", [], Adapter(str(i), "", 1), SamplingParams()) for i in range(200))
    histories.learn(busy, [5] * 8)
    for length, request in enumerate(others):
        histories.learn(request, range(length))
        assert len(histories.of(busy).outputs) == 10
        assert len(histories._by_key) <= 20
        assert sum(len(history.outputs) for history in histories._by_key.values()) <= 1000
