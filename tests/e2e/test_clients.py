"""Outside clients against a real server, unchanged. `clients.txt` lists those to install apart."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.rayless import serving_without_ray
from tests.e2e.live import KEY, assert_parity, needs, serving
from tests.tiny import TOLERANCE, byte_tokenizer, reference_logprobs, save_adapter, save_model

pytestmark = pytest.mark.slow

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}  # a made-up path looks like a hub id
TASK = {
    "task": "sums", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice",
    "doc_to_text": "{{a}} plus {{b}} is", "doc_to_choice": "choices", "doc_to_target": "answer",
    "metric_list": [{"metric": "acc"}],
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # With an adapter, the hf backend cuts a model's vocabulary down to its tokenizer's.
    save_model(
        folder := tmp_path_factory.mktemp("model"), "llama", vocab_size=len(byte_tokenizer())
    )
    return folder


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), model, r=3, lora_alpha=6)


@pytest.fixture(scope="module")
def live(model, adapter, tmp_path_factory):
    shutil.copytree(adapter, (root := tmp_path_factory.mktemp("root")) / "a")
    with serving(
        model, "--served-model-name", "base", "--dtype", "float32", "--cache-memory", "8MiB",
        "--lora-modules", f"a={adapter}", "--adapter-root", root, "--max-model-len", 128,
        env=OFFLINE,
    ) as live:  # fmt: skip
        yield live


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, value in (OFFLINE | {"HF_HOME": str(tmp_path), "OPENAI_API_KEY": KEY}).items():
        monkeypatch.setenv(name, value)

    def run(*command):
        done = subprocess.run(
            [*map(str, command)], cwd=tmp_path, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    return run


@needs("lm_eval")
def test_lm_evaluation_harness_scores_as_its_hf_backend(live, model, adapter, run, tmp_path):
    def score(backend, arguments):
        run(*f"""lm_eval --model {backend} --model_args {arguments} --tasks sums --include_path .
            --device cpu --output_path {backend} --log_samples""".split())  # fmt: skip
        (results,) = (tmp_path / backend).rglob("results_*")
        (samples,) = (tmp_path / backend).rglob("samples_*")
        rows = map(json.loads, samples.read_text().splitlines())
        scores = [float(value) for row in rows for value, _ in row["filtered_resps"]]
        return json.loads(results.read_text())["results"]["sums"]["acc,none"], scores

    rows = [
        {"a": a, "b": b, "choices": [str(a + b + k - a % 3) for k in range(3)], "answer": a % 3}
        for a in range(5, 10)
        for b in range(4)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}}}
    (tmp_path / "sums.yaml").write_text(json.dumps(TASK | data))
    accuracy, scores = score("hf", f"pretrained={model},peft={adapter},dtype=float32")
    ours = score("local-completions", f"model=a,base_url={live.url}/completions,tokenizer={model}")
    assert ours == (accuracy, pytest.approx(scores, abs=TOLERANCE))
    assert len(scores) == 60


@needs("guidellm")
def test_guidellm_gets_every_answer(live, model, run, tmp_path):
    command = f"""guidellm run --backend kind=openai_http,target={live.url[:-3]},model=a
        --tokenizer kind=hf_auto,model={model} --profile kind=concurrent,streams=4
        --data kind=synthetic_text,prompt_tokens=20,output_tokens=10 --disable-progress
        --constraint kind=max_requests,count=20 --output kind=json,path=out.json"""
    run(*command.split())
    (benchmark,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert ([r["output_tokens"] for r in requests["successful"]], requests["errored"]) == (
        [10] * 20,
        [],
    )


def test_schemathesis_finds_no_5xx(live, model, adapter, run, tmp_path):
    # With real names, most requests get past the 404 and reach the engine.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.names]\nvalues = ["base", "a"]\n'
        '[parameters]\n"body.model" = { dictionary = "names", probability = 0.9 }\n'
    )
    before = live.metric("polyrank_sequences_total")
    run(Path(sys.executable).with_name("schemathesis"), "run", f"{live.url[:-3]}/openapi.json",
        "--checks", "not_a_server_error", "--seed", 1, "--max-examples", 40, "--phases", "fuzzing",
        "--request-timeout", 120, "--generation-database", "none",
        "--suppress-health-check", "all", "--exclude-path", "/pause")  # fmt: skip
    assert live.metric("polyrank_sequences_total") > before + 20
    assert live.load("after", "a")[0] == 200
    assert_parity(live.complete("after", prompt := [5, 6, 7]), model, adapter, prompt)


@needs("trl")
def test_each_of_trls_rollouts_has_the_logprobs_of_its_version(model, run, tmp_path):
    versions = [save_adapter(tmp_path / f"v{seed}", model, seed) for seed in range(3)]
    python = Path(shutil.which("trl")).with_name("python")
    with serving_without_ray(model, logprobs_mode="processed_logprobs") as live:
        script = Path(__file__).with_name("trl_rollouts.py")
        report = json.loads(run(python, script, live.url[:-3], *versions).splitlines()[-1])
        assert [card.id for card in live.client.models.list()][1:] == [
            f"trl-policy-v{version}" for version in (2, 3)
        ]
    assert report["dtype"] == "torch.float32"
    for version, rollouts in zip(versions, report["rollouts"], strict=True):
        for tokens, logprobs in rollouts:
            rows = (reference_logprobs(model, version, [5, 6, 7, *tokens])[2:] / 0.7).log_softmax(1)
            expected = rows[range(len(tokens)), tokens].tolist()
            assert logprobs == pytest.approx(expected, abs=TOLERANCE)
