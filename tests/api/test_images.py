"""Chats with images, from the `openai` client to real ranks, against transformers + PEFT."""

import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import PIL.Image
import pytest
import torch
from openai.types.chat import ChatCompletion
from safetensors.torch import load_file

import polyrank
from cluster.adapters.registry import AdapterRegistry
from cluster.generation import image_sources
from cluster.generation.service import GenerationService
from cluster.text.chat_template import render
from deploy.batch.files import read_lines
from deploy.batch.rows import BatchRunner, RowIds
from lora.checkpoint.folder import WEIGHTS
from tests.api.rayless import service_config, with_ranks
from tests.engine.test_families import with_tensors
from tests.tiny import TOLERANCE, save_adapter
from tests.vision import (
    ASK,
    MODELS,
    ask,
    assert_right,
    chat,
    data_url,
    expected,
    picture,
    save_vision_model,
)

FILES = picture(0), picture(1, (24, 64))
TOWER = r".*(visual|vision_tower)\..*"
ADAPTERS = {
    "text": {"target_modules": r".*language_model.*\.(q|o)_proj"},
    "all": {},
    "tower": {"target_modules": TOWER + r"(proj|qkv|\.linear|fc1)", "use_dora": True},
    "projector": {
        "target_modules": r".*language_model.*\.o_proj",
        "modules_to_save": ["merger", "multi_modal_projector", "embed_vision"],
    },
}


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def adapters_for(model, folder, names=ADAPTERS):
    return {name: save_adapter(folder / name, model, **ADAPTERS[name]) for name in names}


def two_rounds(client, model, adapters):
    """The base and every adapter at once. Then the same tokens, with another last image."""
    names = {"base": None} | adapters
    for files in FILES, (FILES[0], picture(2, (24, 64))):
        with ThreadPoolExecutor(len(names)) as threads:
            urls = [data_url(data) for data in files]
            answers = list(threads.map(lambda name, urls=urls: ask(client, name, *urls), names))
        for answer, adapter in zip(answers, names.values(), strict=True):
            assert_right(answer, model, adapter, files)
        firsts = [answer.choices[0].logprobs.content[0].logprob for answer in answers]
        assert all(abs(first - firsts[0]) > TOLERANCE for first in firsts[1:])
    return answers


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_two_images_in_two_turns_with_adapters_on_each_part(tmp_path, name):
    model = save_vision_model(tmp_path / "model", name)
    adapters = adapters_for(model, tmp_path / "adapters")
    with with_ranks(model, lora_dir=tmp_path / "adapters", max_num_batched_tokens=25) as client:
        answers = two_rounds(client, model, adapters)
    # With recurrent state, the first prompt left no snapshot where the second diverges.
    assert all(cached(own) > 0 for own in answers) != name.startswith("qwen3.5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3.5")


@pytest.mark.slow
def test_two_fully_sharded_ranks_with_chunks_shorter_than_an_image(model, tmp_path):
    adapters = adapters_for(model, tmp_path)
    options = {"tensor_parallel_size": 2, "fully_sharded_loras": True, "max_num_batched_tokens": 9}
    with with_ranks(model, lora_dir=tmp_path, **options) as client:
        two_rounds(client, model, adapters)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        port = self.server.server_port
        moves = {"/moved": "/a", "/away": f"http://localhost:{port}/a", "/loop": "/loop"}
        if self.path == "/slow":
            self.server.release.wait(30)
            return
        body = {"/a": FILES[0], "/large": bytes(200_000)}.get(self.path, b"")
        self.send_response(302 if self.path in moves else 200 if body else 404)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.release = [], threading.Event()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.release.set()
        server.shutdown()


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    (folder := root / "media").mkdir()
    for path in folder / "a b.png", root / "secret.png", root / "media.png":
        path.write_bytes(FILES[0])
    (folder / "link.png").symlink_to(root / "secret.png")
    return folder


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    made = adapters_for(model, folder, ["text", "all"])
    tensors = load_file(made["all"] / WEIGHTS)
    tensors["base_model.model.model.visual.blocks.9.attn.qkv.lora_A.weight"] = torch.ones(8, 16)
    with_tensors(made["all"], folder / "odd", tensors)
    return made


@pytest.fixture(scope="module")
def client(model, media, adapters):
    with with_ranks(
        model, lora_dir=adapters["all"].parent, allowed_local_media_path=media,
        allowed_media_domains=["127.0.0.1"], limit_mm_per_prompt='{"image": 3, "video": 0}',
    ) as client:  # fmt: skip
        yield client


def rotated():
    (exif := PIL.Image.Exif())[0x112] = 6
    return picture(3, mode="RGB", kind="JPEG", exif=exif)


@pytest.mark.parametrize(
    "data",
    [
        picture(3, mode="L"), picture(3, mode="P", kind="GIF"), picture(3, mode="RGBA"),
        picture(3, mode="CMYK", kind="JPEG"), picture(3, kind="WEBP"), rotated(),
        picture(3, (1, 1)),
    ],
    ids=["grey", "palette", "transparent", "cmyk", "webp", "rotated", "one-pixel"],
)  # fmt: skip
def test_each_kind_of_file_gives_what_transformers_loads(client, model, adapters, data):
    assert_right(ask(client, "all", data_url(data)), model, adapters["all"], [data])


def test_a_file_a_url_and_a_redirect_give_the_same(client, model, media, host):
    base = f"http://127.0.0.1:{host.server_port}"
    urls = (media / "a b.png").as_uri(), f"{base}/a", f"{base}/moved"
    assert_right(ask(client, "base", *urls), model, None, [FILES[0]] * 3)
    counted = client.post("/tokenize", json={"messages": chat(urls[0])}).json()["count"]
    assert counted == ask(client, "base", urls[0]).usage.prompt_tokens


def huge_header():
    PIL.Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()[:100]


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([data_url(FILES[0][:-2000])], "image 1 .* cut off"),
        ([data_url(FILES[0]), data_url(b"%PDF-1.7")], "image 2 .* not a PNG"),
        ([data_url(picture(0, kind="BMP"))], "not a PNG"),
        ([data_url(huge_header())], "more than 50,000,000 pixels"),
        ([data_url(picture(0, (900, 2)))], "aspect ratio"),
        ([data_url(FILES[0])] * 4, "limit-mm-per-prompt allows 3"),
        (["data:image/png;base64,é"], "not base64"),
        (["ftp://127.0.0.1/a"], "must be data:"),
        (["{media}/a b.png"], "must be data:"),
        *(([f"file://{{media}}{rest}"], "not a file inside") for rest in (
            "/../secret.png", "/link.png", ".png", "/none.png", "", "/%00",
        )),
        (["http://localhost:{port}/a"], "'localhost' is not in --allowed-media-domains"),
        (["http://127.0.0.1:1@localhost:{port}/a"], "'localhost' is not in"),
        (["http://127.0.0.1:{port}/away"], "'localhost' is not in"),
        (["http://127.0.0.1:{port}/loop"], "redirects more than 5"),
        (["http://127.0.0.1:{port}/none"], "status 404"),
        (["http://127.0.0.1:{port}/large"], "larger than"),
        (["http://127.0.0.1:{port}/slow"], "took more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_image_is_a_400_with_the_cause(client, media, host, monkeypatch, urls, cause):
    monkeypatch.setattr(image_sources, "MAX_FILE_BYTES", 100_000)
    monkeypatch.setattr(image_sources, "FETCH_S", 0.2 if "took" in cause else 60)
    host.asked.clear()
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(client, "base", *(url.format(media=media, port=host.server_port) for url in urls))
    assert "/a" not in host.asked


def test_other_requests_that_are_refused(client):
    def refusal(messages, **fields):
        answer = client.post(
            "/v1/chat/completions", json={"model": "base", "messages": messages} | fields
        )
        assert answer.status_code == 400
        return answer.text

    for kind in "video_url", "input_audio":
        assert "not video or audio" in refusal([{"role": "user", "content": [{"type": kind}]}])
    with_image = chat(data_url(FILES[0]))
    assert "wrote [IMG] 2 times" in refusal([{"role": "user", "content": "[IMG]"}, *with_image])
    assert "cannot be scaled" in refusal(with_image, lora=[{"name": "all", "scale": 0.5}])
    assert "blocks.9" in refusal(with_image, model="odd")
    assert "times n pass" in refusal(chat(data_url(FILES[0] + bytes(3 << 20))), n=100)


def test_open_requests_images_have_a_budget(client, monkeypatch):
    monkeypatch.setattr("cluster.generation.images.MAX_HELD_BYTES", len(FILES[0]))
    with pytest.raises(openai.RateLimitError, match="bytes of images"):
        ask(client, "base", *[data_url(FILES[0])] * 2)
    for _ in "ab":
        assert ask(client, "base", data_url(FILES[0])).choices


def test_an_image_leaves_other_messages_parts_readable():
    template = """{% for m in messages %}{% if m.role == 'user' %}
        {%- for part in m.content %}{{ part.type }}{% endfor %}{% else %}{{ m.content }}{% endif %}
        {%- endfor %}"""
    messages = [{"role": "user", "content": [{"type": "image"}]}]
    messages += [{"role": "tool", "content": [{"type": "text", "text": " sun"}]}]
    assert render(template, messages, {}) == "image sun"


def test_tower_tensors_that_do_not_fit_leave_text_as_it_was(client):
    def logprobs(name):
        answer = client.openai.completions.create(
            model=name, prompt="Hi", temperature=0, logprobs=0
        )
        return answer.choices[0].logprobs.token_logprobs

    assert logprobs("odd") == logprobs("all") != logprobs("base")


def test_by_default_nothing_is_fetched_or_read_and_the_processor_takes_options(model, media, host):
    options = {"size": {"shortest_edge": 64, "longest_edge": 640}}
    with with_ranks(model, mm_processor_kwargs=json.dumps({"max_pixels": 640})) as client:
        assert_right(ask(client, "base", data_url(FILES[0])), model, None, FILES[:1], **options)
        host.asked.clear()
        with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
            ask(client, "base", f"http://127.0.0.1:{host.server_port}/a")
        with pytest.raises(openai.BadRequestError, match="needs a server with --allowed-local"):
            ask(client, "base", (media / "a b.png").as_uri())
    assert host.asked == []
    with pytest.raises(ValueError, match="'fps', which is not supported"):
        service_config(model, mm_processor_kwargs={"fps": 2})


@pytest.mark.parametrize("cause", ["--language-model-only", "no preprocessor_config", "only text"])
def test_a_server_with_no_tower_says_why(zoo, model, cause):
    folders = {
        "no preprocessor_config": zoo.model("qwen3.5-vision"),
        "only text": zoo.model("llama"),
    }
    with with_ranks(folders.get(cause, model), language_model_only=cause not in folders) as client:
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(client, "base", data_url(FILES[0]))
        assert client.openai.completions.create(model="base", prompt="Hi").choices


@pytest.mark.slow
def test_a_stored_adapter_whose_tower_tensors_were_unused_now_applies_them(
    model, adapters, tmp_path
):
    def digests(client):
        return [card["digest"] for card in client.get("/v1/adapters").json()["data"]]

    with with_ranks(model, state_dir=str(tmp_path), language_model_only=True) as client:
        assert client.put("/v1/adapters/kept", json={"source": str(adapters["all"])}).is_success
        before = digests(client)
    with with_ranks(model, state_dir=str(tmp_path)) as client:
        assert_right(ask(client, "kept", data_url(FILES[0])), model, adapters["all"], FILES[:1])
        assert digests(client) == before


@pytest.mark.slow
def test_a_script(model, adapters, tmp_path):
    settings = {"dtype": "float32", "cache_memory": "8MiB", "lora_modules": adapters}
    with polyrank.LLM(model, state_dir=str(tmp_path), **settings) as llm:
        (answer,) = llm.chat(chat(data_url(FILES[0])), "all", temperature=0, max_tokens=1)
    _, rows = expected(model, adapters["all"], FILES[:1], answer.token_ids)
    assert answer.logprobs == pytest.approx([rows.max().item()], abs=TOLERANCE)


def test_a_batch_reads_images_from_the_media_path(client, model, adapters, media, tmp_path):
    async def write(output):
        service = GenerationService(
            config := client.config, client.engines, AdapterRegistry(config)
        )
        runner = BatchRunner(service, RowIds(config, service.registry), 1)
        await runner.write(read_lines(tmp_path / "in", 10_000), output)

    body = {"model": "all", "messages": chat((media / "a b.png").as_uri())} | ASK
    body |= body.pop("extra_body")
    line = {"custom_id": "1", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in").write_text(json.dumps(line))
    with (tmp_path / "out").open("wb") as output:
        client.portal.call(write, output)
    answer = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert_right(ChatCompletion.model_validate(answer), model, adapters["all"], FILES[:1])
