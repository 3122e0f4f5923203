"""The small routes, fields and flags that vLLM's and SGLang's clients count on."""

import json
import shutil

import pytest

from tests.api.dialects import TOOLS, marked_up
from tests.api.rayless import service_config
from tests.harness import Local
from tests.tiny import byte_tokenizer, random_prompt

CHAT = {"model": "base", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def model(zoo):
    return zoo.model("llama")


def sent(client, route="/v1/chat/completions", body=CHAT, **fields):
    answer = client.post(route, json=body | fields)
    assert answer.status_code == 200, answer.text
    return client.engines.requests[-1]


def test_small_routes_and_who_may_call_them(application, model):
    client, user = application(model, api_key="user", admin_key="admin"), {"x-api-key": "user"}
    assert [client.get(path).status_code for path in ("/ping", "/health_generate")] == [200, 200]
    assert client.get("/server_info").status_code == 401
    assert client.get("/version", headers=user).json()["version"]
    for path in "/model_info", "/get_model_info":
        info = client.get(path, headers=user).json()
        assert (info["served_model_name"], info["is_generation"]) == ("base", True)
    for call in "POST /pause", "POST /resume", "GET /flush_cache", "POST /reset_prefix_cache":
        assert client.request(*call.split(), headers=user).status_code == 403
        assert application(model, peer="10.0.0.1").request(*call.split()).status_code == 403
    from_a_page = {"Sec-Fetch-Site": "cross-site"}
    assert application(model).get("/flush_cache", headers=from_a_page).status_code == 403


def test_a_rollout_with_no_limit_runs_to_the_end_of_the_context(application, model):
    request = sent(application(model), "/inference/v1/generate", {"token_ids": [5, 6]})
    assert request.sampling.max_tokens == 510


def test_cors_is_off_until_origins_are_given(application, model):
    def allowed(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        answer = client.options("/v1/chat/completions", headers=headers)
        return answer.is_success and answer.headers["access-control-allow-origin"] == origin

    assert not allowed(application(model), "https://a.example")
    client = application(model, allowed_origins='["https://a.example"]', api_key="key")
    assert (allowed(client, "https://a.example"), allowed(client, "https://b.example")) == (1, 0)
    client = application(model, allowed_origins=["*"])
    assert (
        client.delete("/v1/adapters/a", headers={"Origin": "https://a.example"}).status_code == 403
    )


def test_fields_at_their_neutral_values_change_nothing_and_others_are_refused(application, model):
    client, plain = application(model), {"seed": 1}
    neutral = {
        "best_of": 1, "echo": False, "modalities": ["text"], "use_beam_search": False,
        "bad_words": [], "return_routed_experts": False, "length_penalty": 1.0, "verbosity": "low",
        "prediction": {"type": "content", "content": "a"}, "prompt_cache_retention": "24h",
        "add_special_tokens": False, "spaces_between_special_tokens": True, "vllm_xargs": {},
    }  # fmt: skip
    first, second = sent(client, **plain), sent(client, **plain | neutral)
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)
    for name, value in [
        ("best_of", 2), ("modalities", ["audio"]), ("use_beam_search", True), ("colour", False),
        ("add_special_tokens", True), ("top_logprobs", 21),
    ]:  # fmt: skip
        answer = client.post("/v1/chat/completions", json=CHAT | {name: value, "logprobs": True})
        assert (answer.status_code, name.removeprefix("top_") in answer.text) == (400, True)


def test_what_the_openai_packages_types_allow(application, model, tmp_path):
    client = application(marked_up(model, "qwen3", tmp_path / "model")[0])
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    request = sent(client, messages=[refusal, *CHAT["messages"]], reasoning_effort="max")
    assert "assistant No" in byte_tokenizer().decode(request.prompt)
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    request = sent(
        client, tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}
    )
    assert "clock.now" in byte_tokenizer().decode(request.prompt)
    assert ("weather" in request.constraint.lark, "clock" in request.constraint.lark) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    "fields", [{"prompt": [5] * 512}, {"prompt": "a" * 9999}, {"max_tokens": 512}]
)
def test_an_overflow_has_the_words_and_the_code_that_clients_match(application, model, fields):
    body = {"model": "base", "prompt": "a"} | fields
    error = application(model).post("/v1/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 512 tokens")


def test_truncation_and_a_chats_echo(application, model):
    client, prompt = application(model), random_prompt(600)
    body = {"model": "base", "prompt": prompt}
    assert sent(client, "/v1/completions", body, truncate_prompt_tokens=5).prompt == prompt[-5:]
    fitted = sent(client, "/v1/completions", body, truncate_prompt_tokens=-1, max_tokens=12)
    assert fitted.prompt == prompt[-500:]
    messages = [*CHAT["messages"], {"role": "assistant", "content": "Well"}]
    body = CHAT | {"messages": messages, "continue_final_message": True, "echo": True}
    (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == "Well"


def test_a_servers_defaults_give_way_to_a_requests_own(application, model):
    client = application(
        model, override_generation_config='{"temperature": 0.3, "max_new_tokens": 7}',
        default_chat_template_kwargs='{"mood": " glad"}',
    )  # fmt: skip
    for fields, expected in [
        ({}, (0.3, 7, " glad\n")),
        ({"temperature": 1, "max_tokens": 9, "chat_template_kwargs": {"mood": "!"}}, (1, 9, "!\n")),
    ]:
        request = sent(client, **fields)
        ending = byte_tokenizer().decode(request.prompt).rpartition("assistant")[2]
        assert (request.sampling.temperature, request.sampling.max_tokens, ending) == expected
    for fields in {"num_beams": 2}, {"temprature": 1}:
        with pytest.raises(ValueError, match="which is not supported"):
            service_config(model, override_generation_config=fields)


def test_every_name_of_the_base_answers(application, model, zoo):
    modules = {"a": zoo.adapter("llama", "o")}
    client = application(model, served_model_name=["base", "other"], lora_modules=modules)
    assert [card.id for card in client.openai.models.list()] == ["base", "other", "a"]
    assert sent(client, model="other").adapter is None
    assert sent(client, model="other:a").adapter == sent(client, model="a").adapter is not None
    assert client.put("/v1/adapters/other", json={"source": str(modules["a"])}).status_code == 400


@pytest.mark.parametrize("older_form", [False, True])
def test_yarn_by_an_override_keeps_theta_and_raises_the_limit(zoo, tmp_path, older_form):
    def edited(name, fields):
        folder = shutil.copytree(zoo.model("qwen3"), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    theta = {"rope_theta": 77.0}
    stored = theta | {"rope_scaling": None} if older_form else {"rope_parameters": theta}
    name = "rope_parameters" if older_form else "rope_scaling"
    driver = Local(edited("stored", stored), hf_overrides={name: yarn})
    driver.reference = edited("meant", {"rope_parameters": theta | yarn})
    assert driver.rank_plan.max_model_len == 2048
    driver.verify(driver.ask(None, random_prompt(600)))
    with pytest.raises(ValueError, match="rope_scalling, which the model's config does not have"):
        service_config(driver.reference, hf_overrides={"rope_scalling": yarn})
