"""Through the API, drafts change no answer, and the metrics say how many were accepted."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cluster.control.messages import STATUS_S, RoutingTable
from tests.api.rayless import with_ranks
from tests.e2e.live import eventually

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "kind": {"enum": ["cat", "dog"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}
FIELDS = [
    {"temperature": 0},
    {"seed": 1, "guided_json": SCHEMA},
    {"seed": 2, "guided_regex": "(ab|cd){30}!", "n": 2},
    {"seed": 3, "guided_regex": "([a-c]{3} ){9}", "stop": ["a c", "b c"]},
    {"seed": 4, "temperature": 1.5, "logprobs": 2, "frequency_penalty": 0.5},
]


def answers(client):
    """Each request runs three times, so that its earlier answers are drafts for the later ones."""
    body = {"model": "a", "prompt": [5, 6, 7], "max_tokens": 70, "return_token_ids": True}
    asked = (client.post("/v1/completions", json=body | own) for own in FIELDS * 3)
    return [choice for response in asked for choice in response.json()["choices"]]


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {sample.name: sample for family in families for sample in family.samples}


def test_drafts_change_no_answer_under_grammars_stops_and_seeds(zoo):
    model, modules = zoo.model("llama"), {"a": zoo.adapter("llama", "all-r3")}
    with with_ranks(model, lora_modules=modules, speculation="off") as client:
        plain = answers(client)
        time.sleep(2 * STATUS_S)
        assert metrics(client)["vllm:spec_decode_num_draft_tokens_total"].value == 0
    with with_ranks(model, lora_modules=modules) as client:
        drafted = answers(client)
        accepted = "vllm:spec_decode_num_accepted_tokens_total"
        eventually(lambda: metrics(client)[accepted].value > 300, seconds=20)
        # A controller would say which adapters are the busiest.
        replicas = tuple(client.engines.overview().replicas)
        busiest = RoutingTable(epoch=2, replicas=replicas, traffic={("", "a"): 1.0})
        client.portal.call(client.engines.apply_routing_table, busiest)
        share = metrics(client)["polyrank_adapter_draft_acceptance"]
    for found, expected in zip(drafted, plain, strict=True):
        scores = [
            (own.pop("logprobs") or {}).get("token_logprobs", []) for own in (found, expected)
        ]
        assert found == expected
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    assert {choice["finish_reason"] for choice in plain} == {"stop", "length"}
    assert (share.labels["adapter"], 0.5 < share.value <= 1) == ("a", True)
