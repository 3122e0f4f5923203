"""The real app with engines and failures that a test controls, and a browser to look at it."""

import asyncio
import json
import os
import shutil
import socket
from collections import Counter
from urllib.parse import quote

import uvicorn
from selenium import webdriver
from selenium.webdriver.common.by import By
from starlette.responses import HTMLResponse
from starlette.testclient import TestClient

from cluster.adapters.registry import AdapterRegistry
from cluster.api.app import create_app
from cluster.control.messages import ReplicaInfo, ReplicaLoad, ReplicaStatus
from cluster.transport.client import ClusterOverview
from tests.api.engineless import RecordingEngines
from tests.e2e.live import eventually
from worker.messages import Capacity, EngineCoreOutput, SchedulerStats

PREFIX = "/llm"  # where the app is mounted, so that an absolute URL in the page fails
ADMIN_KEY = "admin-key"
CAPACITY = Capacity(1000, 4096, 2048)
EOS = 1
PATIENCE_S = 40


class StagedEngines(RecordingEngines):
    """Replicas that a test sets. Every request gets `script`, but waits after `allowed` tokens."""

    def __init__(self, script):
        super().__init__()
        self._script = script
        self.reset()

    def reset(self):
        self.requests.clear()
        self.script, self.allowed, self.running = self._script, float("inf"), 0
        self.resident = {"r1": set(), "r2": set()}  # digests, by the id of each live replica
        self.routes, self.starting, self.traffic = {}, 0, Counter()

    async def capacity(self):
        return CAPACITY

    async def generate(self, request):
        self.requests.append(request)
        self.traffic[request.tenant, request.name] += 1
        self.running += 1
        tokens = [*self.script, EOS][: request.sampling.max_tokens]
        try:
            for count, token in enumerate(tokens, 1):
                while count > self.allowed:
                    await asyncio.sleep(0.02)
                finish = "stop" if token == EOS else "length" if count == len(tokens) else None
                yield "r1", EngineCoreOutput(request.id, token, finish)
        finally:
            self.running -= 1

    def overview(self):
        replicas = {}
        for name, digests in self.resident.items():
            running = self.running if name == "r1" else 0
            stats = SchedulerStats(running, 0, 1000, 250, 120, 0, 0, 0, frozenset(digests))
            info = ReplicaInfo(name, "node", ("127.0.0.1", 0), 1, (2,), CAPACITY)
            replicas[info] = ReplicaStatus("ready", stats, ReplicaLoad())
        traffic = dict(self.traffic)
        return ClusterOverview(replicas, self.routes, 1, 0, 0, traffic, starting=self.starting)


class Site:
    """The app on loopback. `fault` may be set to "frozen" or to "proxy", for a proxy's HTML 502."""

    def __init__(self, config, engines, portal):
        self.engines, self.fault, self.port = engines, None, 0
        self._portal, self._server = portal, None
        self._app = create_app(config, engines, AdapterRegistry(config))
        self.admin = TestClient(self._app, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        self.admin.portal = portal

    async def __call__(self, scope, receive, send):
        while self.fault == "frozen":
            await asyncio.sleep(0.02)
        if self.fault == "proxy" or not scope["path"].startswith(f"{PREFIX}/"):
            return await HTMLResponse("<h1>502 Bad Gateway</h1>", 502)(scope, receive, send)
        return await self._app(scope | {"root_path": PREFIX}, receive, send)

    def start(self):
        """Listens on the same port as before, unless it is listening."""
        if not self._server:
            listener = socket.create_server(("127.0.0.1", self.port))
            self.port = listener.getsockname()[1]
            options = {"log_config": None, "lifespan": "off", "timeout_graceful_shutdown": 1}
            self._server = uvicorn.Server(uvicorn.Config(self, **options))
            self._serving = self._portal.start_task_soon(self._server.serve, [listener])

    def stop(self):
        self._server.should_exit, self._server = True, None
        self._serving.result()

    def change(self, method, name, tenant=None, **options):
        headers = {"x-polyrank-tenant": tenant} if tenant else {}
        path = f"/v1/adapters/{quote(name, safe='')}"
        response = self.admin.request(method, path, headers=headers, **options)
        assert response.is_success, response.text
        return response.json()

    def upload(self, name, folder, tenant=None):
        files = {file.name: file.read_bytes() for file in folder.glob("adapter_*")}
        return self.change("PUT", name, tenant, files=files)


def open_browser(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in (
        "headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking",
        "disable-component-update", "disable-sync", "no-proxy-server", f"user-data-dir={profile}",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "window-size=1024,640",
        *["no-sandbox"] * (os.geteuid() == 0),
    ):  # fmt: skip
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Page:
    """What a user does and sees, by CSS selector. Hidden elements have no text."""

    def __init__(self, browser, site):
        self.browser, self.site, self.run = browser, site, browser.execute_script

    def open(self, key):
        """Loads the page in a tab that has `key` stored, or no key."""
        stored = f"sessionStorage['polyrank-key:{PREFIX}/'] = {json.dumps(key or '')}"
        command = self.browser.execute_cdp_cmd
        script = command("Page.addScriptToEvaluateOnNewDocument", {"source": stored})
        self.browser.get(f"http://127.0.0.1:{self.site.port}{PREFIX}/")
        command("Page.removeScriptToEvaluateOnNewDocument", script)
        self.sees(*(("#models", "base") if key else ("#lock", "Enter the key")))

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(e => e.checkVisibility()).map(e => e.innerText.trim())",
            selector,
        )

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def rows(self, selector):
        return [row.split("\t") for row in self.texts(f"{selector} tbody tr")]

    def until(self, condition):
        try:
            return eventually(condition, PATIENCE_S)
        except AssertionError:
            print(self.text("body"), self.browser.get_log("browser"))
            raise

    def sees(self, selector, *words):
        self.until(lambda: all(word in self.text(selector) for word in words))

    def type(self, selector, text, key=None):
        """Pastes over a field's text, which is faster than typing, and then presses `key`."""
        self.run("const e = document.querySelector(arguments[0]); e.focus(); e.select()", selector)
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})
        if key:
            self.browser.switch_to.active_element.send_keys(key)

    def press(self, selector, text=""):
        """Clicks the first visible match that holds `text`, once there is one."""
        script = (
            "const found = [...document.querySelectorAll(arguments[0])]"
            ".find(e => e.checkVisibility() && e.textContent.includes(arguments[1]));"
            "found?.scrollIntoView({block: 'center'}); return found"
        )
        self.until(lambda: self.run(script, selector, text)).click()

    def poll(self):
        """Makes the page poll at once, as it does when its tab is shown again."""
        self.run("document.dispatchEvent(new Event('visibilitychange'))")

    def script_errors(self):
        """Uncaught exceptions and breaches of the CSP since the last call."""
        return [entry for entry in self.browser.get_log("browser") if entry["source"] != "network"]
