"""The calls of prime-rl, SkyRL and ART as their sources make them, against transformers + PEFT."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from cluster.adapters.registry import AdapterRegistry
from cluster.transport.cluster_client import ClusterClient
from lora.checkpoint.files import checked_digest
from tests.api.rayless import with_ranks
from tests.api.test_registry import bucket  # noqa: F401
from tests.e2e.live import eventually
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_logprobs, reference_model

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama")


@pytest.fixture(scope="module")
def versions(zoo):
    return [zoo.adapter("llama", name) for name in ("all-r3", "o")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def client(model, folder):
    with with_ranks(
        model, load_replaces=True, logprobs_mode="processed_logprobs", max_logprobs=301,
        return_tokens_as_token_ids=True, lora_resolver_dir=str(folder),
    ) as client:  # fmt: skip
        yield client


def generate(client, name, **params):
    params = {"max_tokens": 8, "logprobs": 1, "ignore_eos": True, "seed": 1} | params
    body = {"model": name, "token_ids": PROMPT, "sampling_params": params, "cache_salt": "1"}
    answer = client.post("/inference/v1/generate", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def assert_sampled_from(model, adapter, tokens, logprobs):
    rows = reference_logprobs(model, adapter, PROMPT + tokens)[-len(tokens) :]
    assert logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)


def assert_rollout_of(model, adapter, answer):
    (choice,) = answer["choices"]
    tokens, content = choice["token_ids"], choice["logprobs"]["content"]
    assert [(c["token"], c["token_id"]) for c in content] == [(f"token_id:{t}", t) for t in tokens]
    assert_sampled_from(model, adapter, tokens, [entry["logprob"] for entry in content])


def load(client, name, path, route="/load_lora_adapter", **fields):
    answer = client.post(route, json={"lora_name": name, "lora_path": str(path)} | fields)
    assert answer.status_code == 200, answer.text


def test_prime_rl_loads_one_name_again_and_again(client, model, versions):
    for version in versions:
        load(client, "policy", version)
        ignored = {"routed_experts_prompt_start": 0, "output_kind": 2, "return_token_ids": True}
        answer = generate(client, "policy", prompt_logprobs=1, top_k=-1, min_p=0.0, **ignored)
        assert_rollout_of(model, version, answer)
        assert (answer["usage"]["completion_tokens"], bool(answer["request_id"])) == (8, True)
        first, *rows = answer["prompt_logprobs"]
        own = [next(iter(row.items())) for row in rows]
        assert (first, [int(token) for token, _ in own]) == (None, PROMPT[1:])
        expected = reference_logprobs(model, version, PROMPT)[range(39), PROMPT[1:]].tolist()
        assert [score["logprob"] for _, score in own] == pytest.approx(expected, abs=TOLERANCE)


def test_art_reads_token_ids_from_a_chats_logprobs(client, model, versions):
    load(client, "run@1", versions[0], "/v1/load_lora_adapter", load_inplace=True)
    messages = [{"role": "user", "content": "Hi"}]
    (choice,) = client.openai.chat.completions.create(
        model="run@1", messages=messages, logprobs=True, max_tokens=5
    ).choices
    tokens = [int(own.token.removeprefix("token_id:")) for own in choice.logprobs.content]
    prompt = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids
    rows = reference_logprobs(model, versions[0], prompt + tokens)[-len(tokens) :]
    found = [own.logprob for own in choice.logprobs.content]
    assert found == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)


def test_skyrl_names_a_checkpoint_that_it_has_only_unpacked(
    client, model, versions, folder, monkeypatch
):
    def sample(name, seed=0):
        body = {"model": name, "prompt": PROMPT, "n": 2, "seed": seed, "logprobs": True}
        return client.post("/v1/completions", json=body | {"return_token_ids": True})

    async def counted(registry, name, *arguments, load=AdapterRegistry.load, **options):
        loads.append(name)
        return await load(registry, name, *arguments, **options)

    loads = []
    assert sample("step_1").status_code == 404
    shutil.copytree(versions[0], folder / "step_1")
    monkeypatch.setattr(AdapterRegistry, "load", counted)
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(sample, ["step_1"] * 6, range(6)))
    assert loads == ["step_1"]
    for choice in answers[0].json()["choices"]:
        scores = choice["logprobs"]["token_logprobs"]
        assert_sampled_from(model, versions[0], choice["token_ids"], scores)
    shutil.copytree(versions[1], folder.parent / "outside")
    (folder / "link").symlink_to(folder.parent / "outside")
    for name in "../outside", "link", str(folder.parent / "outside"), ".", "a" * 300, "a\0":
        assert sample(name).status_code == 404
    (folder / "half").mkdir()
    assert "has no adapter_config.json" in sample("half").text


def test_a_new_server_reads_a_resolved_name_again(application, model, versions, tmp_path):
    for version in versions:
        shutil.copytree(version, tmp_path / "a", dirs_exist_ok=True)
        client = application(model, lora_resolver_dir=str(tmp_path), state_dir=str(tmp_path / "s"))
        answer = client.post("/v1/completions", json={"model": "a", "prompt": "a"})
        assert answer.headers["x-polyrank-adapter"] == checked_digest(version)


@pytest.mark.slow
def test_a_bucket_does_as_that_folder_and_as_any_path(application, model, versions, bucket):  # noqa: F811
    s3fs.S3FileSystem().put(f"{versions[0]}/", "state/run/a/", recursive=True)
    client = application(
        model, lora_resolver_dir="s3://state/run/", lora_modules="b=s3://state/run/a"
    )
    load(client, "c", "s3://state/run/a/")
    for name, digest in (dict.fromkeys("abc", checked_digest(versions[0])) | {"d": None}).items():
        answer = client.post("/v1/completions", json={"model": name, "prompt": "a"})
        assert answer.headers.get("x-polyrank-adapter") == digest
    assert answer.status_code == 404


@pytest.mark.parametrize(
    ("params", "steps"),
    [
        ({"temperature": 0.7, "top_k": 9, "top_p": 0.8}, [
            TemperatureLogitsWarper(0.7), TopKLogitsWarper(9), TopPLogitsWarper(0.8),
        ]),
        ({"temperature": 1.5, "min_p": 0.2, "repetition_penalty": 1.3}, [
            RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(1.5),
            MinPLogitsWarper(0.2),
        ]),
        ({"temperature": 0, "top_k": 2, "repetition_penalty": 2}, [
            RepetitionPenaltyLogitsProcessor(2.0),
        ]),
    ],
)  # fmt: skip
def test_processed_logprobs_are_transformers_scores(client, model, params, steps):
    (choice,) = generate(client, "base", logprobs=301, **params)["choices"]
    ids = torch.tensor([PROMPT + choice["token_ids"]])
    logits = reference_model(model)(ids).logits.detach()
    for end, entry in enumerate(choice["logprobs"]["content"], len(PROMPT)):
        scores = LogitsProcessorList(steps)(ids[:, :end], logits[:, end - 1].clone())
        expected = scores[0].log_softmax(0).clamp(min=-9999).tolist()
        found = {top["token_id"]: top["logprob"] for top in entry["top_logprobs"]}
        assert found == pytest.approx(dict(enumerate(expected)), abs=TOLERANCE)
        assert entry["logprob"] == found[entry["token_id"]] > -9999


def test_allowed_tokens_and_bad_words_are_transformers_greedy_choice(client, model):
    encode, reference = byte_tokenizer().encode, reference_model(model)
    allowed, words, tokens = encode("abcd"), ["aa", "bb", "cc", "da", "db", "abc", "cb"], []
    ban = NoBadWordsLogitsProcessor(list(map(encode, words)))
    while len(tokens) < 30:
        scores = reference(torch.tensor([PROMPT + tokens])).logits[:, -1].detach()
        scores = ban(torch.tensor([[0, 0, 0, *tokens]]), scores)[0]
        tokens.append(max(allowed, key=lambda token: scores[token]))
    params = {"temperature": 0, "max_tokens": 30, "allowed_token_ids": allowed}
    assert generate(client, "base", bad_words=words, **params)["choices"][0]["token_ids"] == tokens
    assert generate(client, "base", **params)["choices"][0]["token_ids"] != tokens
    body = {"model": "base", "prompt": "a", "allowed_token_ids": allowed[:1], "bad_words": ["aa"]}
    assert "ban every token" in client.post("/v1/completions", json=body).text


def test_a_pause_holds_new_requests_on_every_ingress_until_the_next_version(
    client, model, versions
):
    async def another_ingress():
        (other := ClusterClient.for_service(client.config)).dispatcher._signature = ""
        other.apply_routing_table(client.engines._routing_table)
        return other

    other = client.portal.call(another_ingress)
    eventually(lambda: other.ready)
    load(client, "paused", versions[0])
    assert client.post("/pause?mode=keep&clear_cache=false").json() == {"status": "paused"}
    with ThreadPoolExecutor(1) as thread:
        try:
            held = thread.submit(generate, client, "paused")
            eventually(lambda: other.paused)
            time.sleep(0.3)  # a request that was not held would be answered meanwhile
            load(client, "paused", versions[1])
            assert (held.done(), client.get("/health").status_code) == (False, 200)
            assert client.get("/is_paused").json() == {"is_paused": True}
        finally:
            client.post("/resume")
        assert_rollout_of(model, versions[1], held.result())
    eventually(lambda: not other.paused)
    client.portal.call(other.close)


def test_the_prefix_cache_can_be_emptied(client):
    def cached():
        return generate(client, "base")["usage"]["prompt_tokens_details"]["cached_tokens"]

    for method, route in ("POST", "/reset_prefix_cache"), ("GET", "/flush_cache"):
        assert [cached(), cached()][1] == 32
        assert client.request(method, route).status_code == 200
        assert cached() == 0


def test_vllms_metrics_count_a_request(client):
    def read():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [own for family in families for own in family.samples]
        return {name: sum(s.value for s in samples if s.name == f"vllm:{name}") for name in added}

    added = {
        "prompt_tokens_total": 40, "generation_tokens_total": 8, "request_success_total": 1,
        "prefix_cache_queries_total": 40, "prefix_cache_hits_total": 32, "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 1, "inter_token_latency_seconds_count": 7,
        "e2e_request_latency_seconds_count": 1, "request_queue_time_seconds_count": 1,
        "request_prompt_tokens_sum": 40, "request_generation_tokens_sum": 8,
    }  # fmt: skip
    generate(client, "base")
    before = read()
    generate(client, "base")
    assert {name: value - before[name] for name, value in read().items()} == added


@pytest.mark.parametrize("route", ["/init_weight_transfer_engine", "/update_weights", "/sleep"])
def test_a_call_that_cannot_be_honoured_is_a_400_with_the_cause(client, route):
    answer = client.post(route, json={})
    assert answer.status_code == 400
    assert ("GPU memory" if route == "/sleep" else "as a LoRA adapter") in answer.text
