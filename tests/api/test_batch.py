"""`polyrank batch`: its files and rows, with no Ray."""

import asyncio
import collections
import gc
import json
import os
import random
import shutil
import tracemalloc
from functools import partial
from itertools import islice

import pytest

import polyrank
from cluster.adapters.registry import AdapterRegistry
from cluster.generation.service import GenerationService
from deploy.batch.files import locked_output, read_lines, resume
from deploy.batch.rows import BatchRunner, RowIds
from tests.api.engineless import RecordingEngines
from tests.api.rayless import service_config
from tests.tiny import reference_model


def line(custom_id, url="/v1/completions", **body):
    body = {"model": "base", "prompt": "é"} | body
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False)


def read_rows(path):
    return [json.loads(row) for row in path.read_text().splitlines()]


@pytest.fixture
def run(zoo, tmp_path):
    """The command's own steps, in front of engines that only take note."""
    modules = {name: zoo.adapter("llama", name) for name in "oq"}

    def run(data, engines=None, at_once=2, config=None):
        async def write(output):
            ids = RowIds(config, registry := AdapterRegistry(config))
            kept = await resume(output, read(), ids.of_line)
            service = GenerationService(config, engines or RecordingEngines(), registry)
            await BatchRunner(service, ids, at_once).write(islice(read(), kept.rows, None), output)

        if data is not None:
            (tmp_path / "in").write_bytes(data)
        config, read = config or usual, partial(read_lines, tmp_path / "in", 1000)
        with locked_output(tmp_path / "out") as output:
            asyncio.run(write(output))
        return tmp_path / "out"

    usual = service_config(zoo.model("llama"), is_server=False, lora_modules=modules)
    return run


def test_a_bad_line_becomes_an_error_row_and_the_rest_go_on(run):
    cases = [
        (line("first"), "first", 200, None), ("{oops", None, 400, "line 3 is not valid JSON"),
        ("[1]", None, 400, "an object"), (line("a", "/v1/moderations"), "a", 400, "must POST"),
        (line("b", model="lost"), "b", 404, "lost"), (line("c", n=0), "c", 400, "n:"),
        (line("d", stream=True), "d", 400, "stream"),
        (line("e", prompt="x" * 5000), None, 413, "long"),
        (line("f", prompt=[999]), "f", 400, "vocabulary"), (line("\udce9"), None, 400, "UTF-8"),
        (line("last", prompt="a\u2028b"), "last", 200, None),
    ]  # fmt: skip
    text = "\r\n \r\n".join(case[0] for case in cases)
    rows = read_rows(run(text.encode("utf-8-sig", "surrogateescape")))
    for row, (_, custom_id, status, cause) in zip(rows, cases, strict=True):
        assert (row["custom_id"], row["response"]["status_code"]) == (custom_id, status)
        assert cause in row["error"]["message"] if cause else row["error"] is None


def test_a_window_runs_by_adapter(run):
    data = "\n".join(line(str(n), model="oq"[n % 2]) for n in range(4)).encode()
    run(data, engines := RecordingEngines(), at_once=1)
    first, second, third, fourth = (request.digest for request in engines.requests)
    assert first == second != third == fourth


def test_it_resumes_from_a_cut_at_any_byte(run):
    output, draw = run("\n".join(line(str(n)) for n in range(30)).encode()), random.Random(0)
    whole = output.read_bytes()
    for cut in [0, 5, whole.index(b"\n"), len(whole), *draw.sample(range(len(whole)), 8)]:
        output.write_bytes(whole[:cut])
        run(None, engines := RecordingEngines())
        assert [row["custom_id"] for row in read_rows(output)] == list(map(str, range(30)))
        assert len(engines.requests) == 30 - whole[:cut].count(b"\n")


def test_an_output_that_is_not_this_inputs_is_left_alone(run):
    output = run(line("a").encode())
    for data, kept in (line("a", n=2).encode(), output.read_bytes()), (None, b"my notes"):
        output.write_bytes(kept)
        with pytest.raises(ValueError, match="does not answer this input"):
            run(data)
        assert output.read_bytes() == kept


def test_rows_of_another_adapter_model_or_setting_are_refused_and_left_alone(run, zoo, tmp_path):
    def config(model=zoo.model("llama"), seed=0, **settings):  # noqa: B008
        modules = {"o": zoo.adapter("llama", "o", seed)}
        return service_config(model, is_server=False, lora_modules=modules, **settings)

    tuned = shutil.copytree(zoo.model("llama"), tmp_path / "tuned")
    (weights := reference_model(tuned)).model.layers[0].mlp.up_proj.weight.data[3, 3] += 1
    weights.save_pretrained(tuned, max_shard_size="60KB")
    (tmp_path / "template").write_text("another")
    whole = (output := run("\n".join(line(n, model="o") for n in "abc").encode())).read_bytes()
    output.write_bytes(kept := whole[: whole.index(b"\n") + 1])
    for other in (
        config(seed=1), config(tuned), config(dtype="bfloat16"),
        config(chat_template=tmp_path / "template"),
    ):  # fmt: skip
        with pytest.raises(ValueError, match="made by another model, adapter or setting"):
            run(None, config=other)
        assert output.read_bytes() == kept
    run(None, engines := RecordingEngines(), config=config(max_num_seqs=3, replicas=2))
    assert len(engines.requests) == 2


@pytest.mark.parametrize("models", [["o", "o"], ["o", "base"]], ids="-".join)
def test_rows_that_failed_for_a_forgotten_adapter_are_made_again(run, zoo, models):
    data = "\n".join(line("a", model=model) for model in models[::-1]).encode()
    output = run(data, config=service_config(zoo.model("llama"), is_server=False))
    assert [bool(row["error"]) for row in read_rows(output)] == [m == "o" for m in models[::-1]]
    assert [row["error"] for row in read_rows(run(None))] == [None, None]


def test_every_row_is_synced(run, monkeypatch):
    sizes, sync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: sizes.append(os.fstat(file).st_size) or sync(file)
    )
    output = run("\n".join(line(str(n)) for n in range(30)).encode())
    assert (len(set(sizes)) > 3, sizes[-1]) == (True, output.stat().st_size)


def test_an_output_in_a_ray_jobs_working_folder_is_refused(tmp_path, capsys):
    (folder := tmp_path / "runtime_resources" / "working_dir_files").mkdir(parents=True)
    (folder / "in").write_text(line("a"))
    assert polyrank.main(["batch", "m", "-i", str(folder / "in"), "-o", str(folder / "out")]) == 1
    assert "which Ray deletes after the job" in capsys.readouterr().err


def test_ten_times_the_lines_take_no_more_memory(run, tmp_path, monkeypatch):
    # Hashing the model would set the peak, by how many threads' buffers happen to overlap.
    monkeypatch.setattr("deploy.batch.rows.whole_digest", str)

    def peak(count):
        (tmp_path / "out").unlink(missing_ok=True)
        (tmp_path / "in").write_text("\n".join(line(str(n), user="x" * 800) for n in range(count)))
        engines = RecordingEngines()
        engines.requests = collections.deque(maxlen=1)
        gc.disable()  # when it runs depends on other tests, and no row should leave it any work
        tracemalloc.start()
        try:
            run(None, engines)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.enable()

    assert peak(2000) < peak(200) + 200_000  # the 1,800 more lines are 1.6 MB


def test_rows_that_were_made_with_other_quantization_have_other_ids(zoo):
    def identity(**settings):
        config = service_config(zoo.model("llama"), is_server=False, **settings)
        return repr(RowIds(config, AdapterRegistry(config))._settings)

    flags = {}, {"quantization": "nf4"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
    assert len({identity(**own) for own in flags}) == len(flags)
