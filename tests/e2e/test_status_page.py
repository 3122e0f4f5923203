"""The status page in Chromium, in front of the real app with scripted engines."""

import json
import shutil

import pytest
from anyio.from_thread import start_blocking_portal
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from tests.api.dialects import marked_up
from tests.api.rayless import service_config
from tests.e2e.live import needs
from tests.e2e.staged_site import ADMIN_KEY, PREFIX, Page, Site, StagedEngines, open_browser

pytestmark = [pytest.mark.slow, needs("chromedriver")]

TENANTS = {
    "north": {"api_keys": ["north-asks"], "admin_keys": ["north-changes"]},
    "south": {"api_keys": ["south-asks"]},
}
SHARED = [f"a-{number}" for number in range(1, 150)]  # names of the same files
MARKUP = '<img src=x onerror="document.title=1">/?#%\\'
THOUGHT, STORY = "Let me think.", "Once <b>upon</b> a time."


@pytest.fixture(scope="module")
def folders(zoo):
    return {name: zoo.adapter("llama", name) for name in ("o", "q")}


@pytest.fixture(scope="module")
def _opened(zoo, folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("status-page")
    (root / "tenants.yaml").write_text(json.dumps(TENANTS))
    model, tokenizer = marked_up(zoo.model("llama"), "glm4.7", root / "model")
    config = service_config(
        model, state_dir=str(root / "state"), tenants=root / "tenants.yaml", admin_key=ADMIN_KEY,
        lora_modules=[f"cold={folders['q']}", *(f"{name}={folders['o']}" for name in SHARED)],
        replicas=2,
    )  # fmt: skip
    engines = StagedEngines(tokenizer.encode(f"<think>{THOUGHT}</think>{STORY}"))
    with start_blocking_portal() as portal, open_browser(root / "profile") as browser:
        site = Site(config, engines, portal)
        site.start()
        yield Page(browser, site)
        site.stop()


@pytest.fixture
def page(_opened):
    yield _opened
    _opened.site.fault = None
    _opened.site.start()
    _opened.site.engines.reset()
    assert _opened.script_errors() == []


@pytest.fixture
def site(page):
    """Removes the adapters that the test added."""
    yield page.site
    for card in page.site.admin.get("/v1/adapters").json()["data"]:
        if card["name"] not in ("cold", *SHARED):
            page.site.change("DELETE", card["name"], card["tenant"])


@pytest.fixture
def engines(site):
    return site.engines


def ask(page, prompt="Tell a story"):
    page.type("#prompt", prompt)
    page.press("#ask")


def tick_only(page, *names):
    page.press("#tick-none")
    for name in names:
        page.type("#filter", name)
        page.press("#models label", name)


def phases(page):
    return page.texts("article .badge")


def names(page):
    return page.texts("#adapters .link")


def test_a_server_that_does_not_answer_is_reported(page, site):
    def opacity():
        return float(page.find("#replicas").value_of_css_property("opacity"))

    page.open("north-asks")
    for fault, cause in ("frozen", "in time"), ("proxy", "HTTP 502"), ("stopped", "connection"):
        site.fault = fault
        if fault == "stopped":
            site.stop()
        page.poll()
        page.sees("#banner", "not answering", cause, "Retrying", "Last seen at")
        assert [row[:2] for row in page.rows("#replicas")] == [["r1", "unknown"], ["r2", "unknown"]]
        assert opacity() < 1

        site.fault = None
        site.start()
        page.until(lambda: not page.text("#banner"))
        assert (page.texts("#replicas .badge"), opacity()) == (["ready", "ready"], 1)


def test_lost_replicas_are_counted_and_then_an_alarm(page, site, engines):
    engines.routes = {site.change("GET", "a-1")["digest"]: ("r1", "r2")}
    engines.traffic["north", "a-1"] = 1
    page.open("north-asks")
    assert ("2 of 2 ready" in page.text("#summary"), page.text("#banner")) == (True, "")
    assert page.rows("#traffic")[0][-1] == "r1, r2"

    del engines.resident["r2"]
    page.poll()
    page.sees("#summary", "1 of 2 ready")
    assert "1 of 2" in page.text("#banner .warn")
    assert page.texts("#replicas .badge") == ["ready", "missing"]
    assert page.rows("#traffic")[0][-1] == "r1"

    engines.resident, engines.starting = {}, 2
    page.poll()
    page.sees("#banner .bad", "No replica is ready", "2 replicas starting")
    assert page.texts("#replicas .badge") == ["starting", "starting"]
    assert "r1" not in page.text("#traffic")


def test_each_phase_of_an_answer_is_marked_and_stop_keeps_the_text(page, engines):
    engines.allowed = 0
    page.open("north-asks")
    tick_only(page, "cold")
    ask(page)
    assert phases(page) == ["Waiting"]
    engines.allowed = len(engines.script) - len(" a time.")
    page.sees("article .text", "Once <b>upon</b>")
    assert (phases(page), page.text("article .thought")) == (["Streaming"], THOUGHT)

    page.press("#stop")
    page.until(lambda: engines.running == 0)
    assert (phases(page), page.text("article .text")) == (["Stopped"], "Once <b>upon</b>")

    engines.allowed = float("inf")
    page.press("#ask")
    page.until(lambda: phases(page) == ["Done"])
    assert page.text("article .text") == STORY
    assert engines.requests[-1].sampling.max_tokens > 1000  # the page sets no limit of its own

    page.type("#max-tokens", "7")
    page.press("#ask")
    page.until(lambda: phases(page) == ["Cut at the token limit"])
    assert page.text("article .thought") == THOUGHT[:6]


def test_ten_answers_stream_and_the_figures_stay_live(page, site, engines):
    engines.allowed = len(engines.script) - 1
    page.open("north-asks")
    page.press("#tick-none")
    page.type("#filter", "a-13")
    page.press("#tick-shown")
    page.press("#models label", "a-13")  # leaves a-130 to a-139
    ask(page)
    page.until(lambda: phases(page) == ["Streaming"] * 10)
    page.until(lambda: page.rows("#replicas")[0][3] == "10")

    site.stop()
    page.until(lambda: phases(page) == ["Failed"] * 10)
    assert page.texts("article .text") == [STORY[:-1]] * 10


def test_the_list_follows_the_registry(page, site, folders):
    site.upload("mine-old", folders["o"], "north")
    page.open("north-asks")
    page.type("#search", "mine")
    assert names(page) == ["mine-old"]

    site.change("DELETE", "mine-old", "north")
    first = site.upload("mine-new", folders["o"], "north")
    page.until(lambda: names(page) == ["mine-new"])
    assert page.rows("#adapters")[0][1] == first["digest"][:12]
    page.type("#filter", "mine")
    assert [name for name in page.texts("#models label") if "mine" in name] == ["mine-new"]

    site.upload("mine-new", folders["q"], "north")
    second = site.change("PATCH", "mine-new", "north", json={"pinned": True})
    page.poll()
    page.sees("#adapters", second["digest"][:12], "pinned")
    local_time = "return new Date(arguments[0] * 1000).toLocaleTimeString()"
    assert page.run(local_time, second["created"]).split()[0] in page.rows("#adapters")[0][2]


def test_one_of_150_adapters_is_found_with_its_place(page, site, engines):
    engines.resident["r2"] = {site.change("GET", "a-1")["digest"]}
    page.open("north-asks")
    assert (names(page), "of 150" in page.text("#adapters .pager")) == (SHARED[:12], True)
    assert "first 24 of 151" in page.text("#models-note")
    for name, place in ("a-149", "r2"), ("cold", "Not loaded"):
        page.type("#search", name)
        assert (names(page), page.rows("#adapters")[0][-1]) == ([name], place)

    page.press("#replicas .link", "149 adapters")
    page.press("#adapters button", "Next")
    assert (names(page), "of 149" in page.text("#adapters .pager")) == (SHARED[12:24], True)


def test_traffic_and_usage_are_under_the_name_that_was_asked(page):
    page.open("south-asks")
    tick_only(page, "a-77")
    ask(page)
    page.until(lambda: phases(page) == ["Done"])
    page.poll()
    page.until(lambda: page.texts("#traffic .link") == ["a-77"])

    (request,) = page.site.engines.requests
    counts = [1, len(request.prompt), 0, len(page.site.engines.script) + 1]
    Select(page.find("#period")).select_by_visible_text("All time")
    page.sees("#usage", "a-77")
    assert page.rows("#usage")[0] == ["a-77", *map(str, counts)]


def test_a_missing_wrong_or_odd_key(page):
    page.open(None)
    assert (page.text("#key-note"), page.text("main, #banner")) == ("This server needs a key.", "")
    page.type("#key", "wrong", Keys.ENTER)
    page.until(lambda: page.text("#key-note") == "That key was refused.")
    page.type("#key", "north\u2011asks", Keys.ENTER)
    page.sees("#key-note", "That key was refused.", "U+2011")
    page.type("#key", " north-asks ", Keys.ENTER)
    page.sees("#identity", "north")
    assert not page.text("#lock")

    page.browser.refresh()
    page.sees("#adapters", "a-1")
    page.press("#change-key")
    page.press("#forget-key")
    page.sees("#key-note", "needs a key")
    assert "a-1" not in page.run("return document.body.textContent")


def test_a_phone_shows_all_of_a_long_name(page, site, engines, folders, request):
    overflowing = (
        "return [...document.querySelectorAll('body *')].filter(e => e.checkVisibility() && "
        "e.getBoundingClientRect().right > 360).map(e => e.outerHTML.slice(0, 80))"
    )
    digest = site.upload(name := "n" * 256, folders["q"], "north")["digest"]
    engines.resident["r1"] = {f"{digest}/north"}
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    command = page.browser.execute_cdp_cmd
    command("Emulation.setDeviceMetricsOverride", phone)
    request.addfinalizer(lambda: command("Emulation.clearDeviceMetricsOverride", {}))
    page.open("north-changes")
    page.type("#search", "nnn")
    page.press("#tick-none")
    page.type("#filter", "nnn")
    page.press("#tick-shown")
    ask(page)
    page.poll()
    for part in "#traffic", "#adapters", "#answers":
        page.sees(part, name)
    assert page.run(overflowing) == []
    assert page.find("#adapters tbody tr").size["height"] < phone["height"] * 0.6
    assert page.texts("#adapters td")[-1] == "r1"

    page.press("#adapters .link")
    page.sees("#details", name, "Versions")
    assert page.run(overflowing) == []


def test_focus_and_selection_outlast_a_refresh(page, engines):
    engines.traffic.update({("north", "a-1"): 3, ("north", "a-2"): 2, ("north", "a-3"): 1})
    page.open("north-asks")
    page.find("#traffic .link").send_keys(Keys.TAB, Keys.TAB)
    page.run("getSelection().selectAllChildren(document.querySelector('#adapters code'))")
    in_use = "return [document.activeElement.textContent, getSelection().toString()]"
    before = page.run(in_use)
    assert before == ["a-3", page.texts("#adapters code")[0]]

    engines.traffic["north", "a-3"] = 9
    page.poll()
    page.until(lambda: page.texts("#traffic .link") == ["a-3", "a-1", "a-2"])
    assert page.run(in_use) == before


def test_nothing_is_sent_by_accident_and_the_page_says_why(page, engines):
    page.open("north-asks")
    page.type("#prompt", "Hi")
    page.type("#filter", "cold ", Keys.ENTER)
    assert "cold" in page.texts("#models label")
    assert "Nothing was sent" in page.text("#models-note")
    page.type("#max-tokens", "5", Keys.ENTER)
    page.type("#filter", "no such name")
    assert "No model matches" in page.text("#models-note")
    page.type("#search", "no such name")
    assert page.text("#adapters") == "No adapter matches."

    page.press("#tick-none")
    page.press("#ask")
    assert page.text("#ask-note") == "Tick at least one model."
    assert (phases(page), engines.requests) == ([], [])


def test_the_docs_page_is_linked_and_its_document_takes_a_key_and_an_upload(page, site):
    page.open(None)
    page.press("nav a", "API reference")
    page.until(lambda: page.browser.title == "Polyrank API")
    assert page.browser.current_url.endswith(f"{PREFIX}/docs")
    page.script_errors()  # Swagger UI comes from a CDN, which the test's browser cannot reach

    # Swagger UI draws its Authorize button and the upload's file field from these.
    document = page.run("return fetch('openapi.json').then(response => response.json())")
    upload = document["paths"]["/v1/adapters/{name}"]["put"]
    (scheme, *_), *_ = upload.get("security") or document["security"]
    assert document["components"]["securitySchemes"][scheme]["scheme"] == "bearer"
    assert "multipart/form-data" in upload["requestBody"]["content"]


def test_upload_verdicts_rollback_and_removal(page, site, folders, tmp_path):
    def send(folder):
        page.find("#upload-files").clear()
        page.find("#upload-files").send_keys("\n".join(map(str, folder.glob("adapter_*"))))
        page.press("#send-upload")

    def with_config(name, **fields):
        config = shutil.copytree(folders["q"], tmp_path / name) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | fields))
        return config.parent

    page.open("north-changes")
    page.type("#search", "<img")
    page.press("#open-upload")
    page.type("#upload-name", MARKUP)
    send(with_config("refused", peft_type="IA3"))
    page.sees("#upload-verdict .bad", "Refused", "IA3")
    send(folders["o"])
    page.sees("#upload-verdict .good", "Accepted", MARKUP)
    first = site.change("GET", MARKUP, "north")["digest"]
    send(folders["q"])
    page.sees("#upload-verdict .bad", "already loaded")
    page.press("#upload button", "Close")

    page.press("#adapters .link", MARKUP)
    page.press("#details button", "Upload a new version")
    send(with_config("noticed", trained_by="me"))
    page.sees("#upload-verdict", "Accepted", "trained_by")
    page.press("#upload button", "Close")

    page.press("#adapters .link", MARKUP)
    page.press("#details button", "Roll back")
    page.sees("#details .facts", first, "KiB")
    assert site.change("GET", MARKUP, "north")["digest"] == first
    assert (page.texts("img"), page.browser.title) == ([], "Polyrank")

    page.press("#details button", "Remove")
    page.browser.switch_to.alert.accept()
    page.sees("#details", "Removed", "no longer there")


def test_each_key_sees_and_changes_only_what_it_may(page, site, folders):
    site.upload("own-north", folders["o"], "north")
    site.upload("own-south", folders["q"], "south")
    page.open("north-asks")
    page.type("#search", "own-")
    assert (names(page), page.texts("#tenant")) == (["own-north"], [])
    page.press("#adapters .link")
    page.press("#details button", "Pin")
    page.sees("#details-verdict .bad", "refused", "key")

    page.open(ADMIN_KEY)
    page.type("#search", "own-")
    assert names(page) == ["north/own-north", "south/own-south"]
    page.press("#adapters .link", "south")
    page.press("#details button", "Pin")
    page.sees("#details button", "Unpin")
    assert site.change("GET", "own-south", "south")["pinned"]
    page.press("#details button", "Close")

    Select(page.find("#tenant")).select_by_value("north")
    page.until(lambda: names(page) == ["own-north"])
    assert page.find("#tenant").is_displayed()
    tick_only(page, "own-north")
    ask(page)
    page.until(lambda: phases(page) == ["Done"])
    assert [request.tenant for request in site.engines.requests] == ["north"]
