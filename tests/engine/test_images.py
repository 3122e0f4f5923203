"""Prompts with images in the engine alone, against transformers + PEFT."""

import hashlib
import json
import shutil
import threading

import pytest
import torch

from tests.engine.test_loading import rewritten
from tests.harness import Local, engine_config
from tests.tiny import TOLERANCE, random_prompt, save_adapter
from tests.vision import IMAGE_ID, MODELS, expected, picture, save_vision_model
from worker.images.processor import ImageProcessor
from worker.images.tower import Tower
from worker.messages import Image
from worker.models.families import read_spec


def ask(driver, adapter, seed, max_tokens=4):
    """Send a chat with one image. Returns a function that waits for its answer and checks it."""
    data, spec = picture(seed), driver.rank_plan.spec.vision
    prompt, _ = expected(driver.reference, None, [data], [0])
    start, end = prompt.index(IMAGE_ID), len(prompt) - prompt[::-1].index(IMAGE_ID)
    grid = spec.grid(ImageProcessor(driver.config, spec)(data))
    image = Image(hashlib.sha256(data).hexdigest(), data, start, end, *grid)
    answer = driver.ask(adapter, prompt, max_tokens, images=(image,), logit_bias={IMAGE_ID: -100})

    def check():
        driver.finish(answer)
        assert answer.finish == "length", answer.updates[-1].error
        rows = expected(driver.reference, adapter, [data], answer.tokens)[1].tolist()
        for update, row in zip(answer.updates, rows, strict=True):
            assert max(abs(value - row[token]) for token, value in update.logprobs.top) < TOLERANCE

    return check


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_each_model_on_a_gpu(tmp_path, name):
    model = save_vision_model(tmp_path / "model", name)
    adapter, driver = save_adapter(tmp_path / "all", model), Local(model, device="cuda")
    for check in [ask(driver, own, seed) for seed in range(2) for own in (None, adapter)]:
        check()
    assert driver.engine.worker.failures == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_preemption_in_the_gpus_loop_with_no_room_for_features(tmp_path, name):
    model = save_vision_model(tmp_path / "model", name)
    adapter = save_adapter(tmp_path / "all", model, target_modules=["qkv", "out_proj", "o_proj"])
    driver = Local(model, pipelined=True, encoder_cache_memory=0)
    capacity, pages = driver.scheduler.capacity, driver.scheduler.pages
    driver.preload(adapter)
    checks = [ask(driver, own, seed, 60) for seed in range(2) for own in (None, adapter)]
    while len(driver.scheduler.running) < len(checks):
        driver.step()
    pages.allocate(pages.available - capacity.sequence_pages(1))  # as if the arena were small
    for check in checks:
        check()
    assert driver.scheduler.stats().preemptions > 0
    assert driver.scheduler.images.cache.held == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3-vl-moe")


def test_a_stream_goes_on_while_an_image_is_encoded_once_for_each_tower(
    model, tmp_path, monkeypatch
):
    def encode(tower, processed, adapter, encode=Tower.encode):
        calls.append(adapter is not None)
        assert release.wait(60)
        return encode(tower, processed, adapter)

    calls, release = [], threading.Event()
    monkeypatch.setattr(Tower, "encode", encode)
    driver = Local(model)
    adapters = [save_adapter(tmp_path / n, model, target_modules=[n]) for n in ("o_proj", "qkv")]
    checks = [ask(driver, adapter, 0) for adapter in (None, *adapters)]
    (stream,) = driver.finish(driver.ask(None, random_prompt(9), 20))
    assert len(stream.tokens) == 20
    release.set()
    for check in checks:
        check()
    assert calls == [False, True]


def test_a_tower_that_fails_ends_only_its_images_request(model, monkeypatch):
    driver = Local(model)
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "encode", lambda *_: torch.empty(1 << 60))
        with pytest.raises(AssertionError, match="an image could not be encoded: RuntimeError"):
            ask(driver, None, 0)()
    ask(driver, None, 0)()


def test_qwen3_vls_experts_as_they_are_published(model, tmp_path):
    def turned(tensors):
        stacks = {key: own for key, own in tensors.items() if ".experts." in key}
        assert {own.shape for own in stacks.values()} == {(5, 24, 40), (5, 40, 12)}
        return tensors | {key: own.mT.contiguous() for key, own in stacks.items()}

    shutil.copy(model / "preprocessor_config.json", tmp_path)
    driver = Local(rewritten(model, tmp_path, turned))
    driver.reference = model
    ask(driver, None, 0)()


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("qwen3-vl", "preprocessor_config", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("qwen2.5-vl", "preprocessor_config", {"size": None, "min_pixels": 64, "max_pixels": 4096}),
        ("mistral3", "preprocessor_config", {"image_processor_type": "PixtralImageProcessorFast"}),
        ("gemma3", "preprocessor_config", {"do_pan_and_scan": None, "image_seq_length": 256}),
        ("gemma4-e", "processor_config", {}),
    ],
)
def test_processors_configs_as_they_are_published(tmp_path, name, file, changes):
    model = save_vision_model(tmp_path, name)
    config, spec, data = engine_config(model), read_spec(model).vision, picture(0, (90, 70))
    usual = ImageProcessor(config, spec)(data)["pixel_values"]
    fields = json.loads((path := model / "preprocessor_config.json").read_text()) | changes
    path.unlink()
    nested = {"image_processor": fields} if file == "processor_config" else fields
    (model / f"{file}.json").write_text(json.dumps(nested))
    assert torch.equal(ImageProcessor(config, spec)(data)["pixel_values"], usual)
