"""A real server, as a real Prometheus sees it."""

import json
import re
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.live import KEY, ROOT, eventually, free_port, needs, serving
from tests.tiny import random_prompt

pytestmark = pytest.mark.slow

MONITORING = ROOT / "k8s" / "monitoring"
MARKUP = '<img src=x onerror="document.title=1">\\'


@pytest.fixture(scope="module")
def live(zoo):
    modules = f"a={zoo.adapter('llama', 'o')}", f"x,y={zoo.adapter('llama', 'q')}"
    with serving(
        zoo.model("llama"), "--served-model-name", "base", "--cache-memory", "8MiB",
        "--lora-modules", *modules, "--api-key", KEY, "--admin-key", KEY, "--log-requests",
    ) as live:  # fmt: skip
        assert live.load(MARKUP, zoo.adapter("llama", "all-r3"))[0] == 200
        yield live


def labels(live, name):
    families = text_string_to_metric_families(live.call("/metrics")[1])
    return [s.labels for family in families for s in family.samples if s.name == name]


def test_the_counters_agree_with_what_clients_were_told(live):
    def counters():
        names = (
            "prompt_tokens_total", "cached_tokens_total", "generated_tokens_total",
            "time_to_first_token_seconds_count", "inter_token_latency_seconds_count",
            "sequences_total", "adapter_loads_total", "adapter_evictions_total",
        )  # fmt: skip
        return [live.metric(f"polyrank_{name}") for name in names]

    before, resident = counters(), live.ready_replicas()[0]["adapters"]
    usages = [live.complete(name, random_prompt(40), 9).usage for name in ("a", "a", "x,y", MARKUP)]
    assert [now - then for now, then in zip(counters(), before, strict=True)] == [
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.prompt_tokens_details.cached_tokens for usage in usages),
        sum(usage.completion_tokens for usage in usages),
        4, 4 * 8, 4, 3 - len(resident), 0,
    ]  # fmt: skip

    (info,) = labels(live, "vllm:lora_requests_info")
    assert (info["running_lora_adapters"], info["waiting_lora_adapters"]) == (f"{MARKUP},a", "")
    (cache,) = labels(live, "vllm:cache_config_info")
    assert int(cache["num_gpu_blocks"]) == live.metric("polyrank_arena_pages")
    eventually(lambda: len(labels(live, "polyrank_adapter_requests_per_second")) == 3)


def test_the_log_has_each_requests_id_and_none_of_its_text(live):
    response = live.complete("a", "a private matter")
    eventually(lambda: response.id in live.log)
    assert "private matter" not in live.log


@needs("prometheus")
def test_every_alert_and_panel_finds_data_in_prometheus(live, tmp_path):
    port, target = free_port(), {"targets": [f"127.0.0.1:{live.port}"]}
    job = {
        "job_name": "polyrank",
        "authorization": {"credentials": KEY},
        "static_configs": [target],
    }
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(tmp_path / "rules.yaml")],
        "scrape_configs": [job],
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]["groups"]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [group]}))
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    # Without its threshold an alert has a value, unless a name or a label in it is wrong.
    queries = [re.sub(r"^absent| (>|==) [\d.]+$", "", rule["expr"]) for rule in group["rules"]]
    queries += [
        target["expr"].replace("$model", "base").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]

    def get(path, **query):
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/api/v1/{path}?{urlencode(query)}"
            return json.load(build_opener(ProxyHandler({})).open(url))["data"]

    def has_number(query):
        live.complete("a", random_prompt(40))
        results = (get("query", query=query) or {}).get("result")
        return results and all(result["value"][1] != "NaN" for result in results)

    with subprocess.Popen(
        ["prometheus", f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}",
         f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"]
    ) as prometheus:  # fmt: skip
        try:
            for query in queries:
                print(query)
                eventually(lambda query=query: has_number(query), seconds=60)
            rules = get("rules")["groups"][0]["rules"]
            assert {(rule["health"], rule["state"]) for rule in rules} == {("ok", "inactive")}
        finally:
            prometheus.terminate()
