"""A real server, as a real Prometheus and a real browser see it."""

import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.common.by import By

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


def open_browser(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        "headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking",
        "disable-component-update", "disable-sync", "no-proxy-server", f"user-data-dir={profile}",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["no-sandbox"] * (os.geteuid() == 0),
    ):  # fmt: skip
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@needs("chromedriver")
def test_the_status_page(live, tmp_path):
    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return browser.execute_script(script, selector)

    prompt, names = "<b>hi</b>", ["base", "a", "x,y", MARKUP]
    expected = [
        live.client.chat.completions.create(
            model=name,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=128,
            temperature=0,
        )
        for name in names
    ]
    with open_browser(tmp_path) as browser:
        browser.get(f"http://127.0.0.1:{live.port}/")
        eventually(lambda: "key is missing" in texts("#summary")[0])
        browser.find_element(By.ID, "key").send_keys(KEY)
        eventually(lambda: len(texts("#models label")) == 4 and MARKUP in texts("#traffic td"))
        assert texts("#replicas td")[:2] == [live.ready_replicas()[0]["id"], "ready"]
        assert MARKUP in texts("#replicas td")[-1]

        browser.find_element(By.ID, "prompt").send_keys(prompt)
        browser.find_element(By.TAG_NAME, "button").click()
        eventually(lambda: len(texts("article[aria-busy=false]")) == 4)
        assert texts("article h3") == names
        assert texts("article p") == [response.choices[0].message.content for response in expected]
        assert (texts("img, b"), browser.title) == ([], "Polyrank")
