"""`polyrank.LLM`, as a script uses it."""

import asyncio
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import polyrank
from tests.e2e.live import ROOT, alive, eventually
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_logprobs


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def llm(zoo, state_dir):
    modules = {"a": zoo.adapter("llama", "all-r3")}
    settings = {"dtype": "float32", "cache_memory": "8MiB", "max_num_seqs": 2, "device": "cpu"}
    settings |= {"state_dir": str(state_dir), "state_grace": 2, "keep_versions": 1}
    with polyrank.LLM(zoo.model("llama"), lora_modules=modules, **settings) as llm:
        yield llm


def check(answer, zoo, kind, prompt):
    tokens = answer.token_ids
    rows = reference_logprobs(zoo.model("llama"), zoo.adapter("llama", kind), prompt + tokens)
    best = rows[-len(tokens) :].max(1)
    assert tokens == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values, abs=TOLERANCE)


def test_each_prompt_gets_its_own_adapter(llm, zoo):
    llm.load("b", zoo.adapter("llama", "dora"))
    kinds, prompts = {"a": "all-r3", None: None, "b": "dora"}, [*map(random_prompt, range(3, 12))]
    answers = llm.generate(prompts, names := [*kinds] * 3, temperature=0)
    for answer, name, prompt in zip(answers, names, prompts, strict=True):
        check(answer, zoo, kinds[name], prompt)
    (answer,) = llm.generate(prompts[0], temperature=0)  # a list of tokens is one prompt
    check(answer, zoo, None, prompts[0])


def test_it_tends_its_state_dir_as_a_server_does(llm, zoo, state_dir):
    before = set((state_dir / "files").iterdir())
    llm.load("c", zoo.adapter("llama", "o"))
    (first,) = set((state_dir / "files").iterdir()) - before
    llm.load("c", zoo.adapter("llama", "q"))
    eventually(lambda: not first.exists())
    check(llm.generate([3, 4], "a", temperature=0)[0], zoo, "all-r3", [3, 4])


def test_chat_inside_a_running_loop(llm, zoo):
    async def notebook_cell():
        return llm.chat([messages], "a", temperature=0, max_tokens=5)

    messages, tokenizer = [{"role": "user", "content": "Hi"}], byte_tokenizer()
    (answer,) = asyncio.run(notebook_cell())
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    check(answer, zoo, "all-r3", prompt)
    assert (answer.text, answer.finish_reason) == (tokenizer.decode(answer.token_ids), "length")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"adapter": "lost"}, "no model or adapter named 'lost'"), ({"top_q": 1}, "top_q"),
        ({"adapter": ["a"]}, "1 adapters for 2"), ({"max_tokens": 511}, "maximum context length"),
    ],
)  # fmt: skip
def test_bad_input_names_its_cause_and_harms_no_later_call(llm, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(["a", "bc"], **arguments)
    assert llm.generate("a", guided_choice=["ok"])[0].text == "ok"


def test_prompts_of_other_shapes_are_understood(llm):
    def tokens(prompts, adapter="a"):
        return [answer.token_ids for answer in llm.generate(prompts, adapter, temperature=0)]

    texts = ["The capital", "of France"]
    ids, expected = byte_tokenizer()(texts).input_ids, tokens(texts)
    assert expected[0] != expected[1]
    for prompts in (
        (text for text in texts), tuple(texts), np.array(texts), [{"prompt": t} for t in texts],
        [{"prompt_token_ids": own} for own in ids], [*map(torch.tensor, ids)],
    ):  # fmt: skip
        assert tokens(prompts) == expected
    assert tokens({"prompt": texts[0]}) == tokens(np.array(ids[0])) == expected[:1]
    assert tokens(texts, iter("aa")) == expected


@pytest.mark.parametrize(
    ("prompts", "fields", "cause"),
    [
        ({"text": "a"}, {}, "only prompt or prompt_token_ids"), ({"a", "b"}, {}, "cannot be a set"),
        (b"a", {}, "cannot be a bytes"), (None, {}, "prompt"), ("a", {"model": "a"}, "`adapter`"),
        ("a", {"adapter": {"a": 1}}, "`adapter` takes"), ("a", {"stream": True}, "stream"),
        ("a", {"stop": object()}, "not JSON"), ({"prompt_token_ids": "3 4"}, {}, "must be a list"),
    ],
)  # fmt: skip
def test_a_value_that_is_not_understood_raises(llm, prompts, fields, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompts, **fields)


def test_each_prompt_has_its_own_fields_and_bad_rows_can_come_back_as_errors(llm, zoo):
    prompts, own = [[3, 4], [5], [6, 7], [8]], [{"max_tokens": 2}, {"top_p": 7, "n": 2}, None, {}]
    call = {"adapter": ["a", "a", None, "lost"], "per_prompt": own, "max_tokens": 4}
    with pytest.raises(ValueError, match=r"^row 1: .*top_p"):
        llm.generate(prompts, **call)
    first, bad, again, base, lost = llm.generate(prompts, **call, temperature=0, on_error="return")
    check(first, zoo, "all-r3", prompts[0])
    check(base, zoo, None, prompts[2])
    assert [len(own.token_ids) for own in (first, bad, base)] == [2, 0, 4]
    assert (bad, bad.finish_reason, first.error) == (again, "error", None)
    assert "top_p" in bad.error
    assert "'lost'" in lost.error


def test_a_long_call_shows_its_progress(llm, capsys, monkeypatch):
    monkeypatch.setitem(llm._engine.answer.__globals__, "PROGRESS_AFTER_S", 0)
    llm.generate(["a", "b"], use_tqdm=False)
    assert not capsys.readouterr().err
    llm.chat([[{"role": "user", "content": "Hi"}]] * 3, max_tokens=1)
    assert "3/3" in capsys.readouterr().err


def test_chat_takes_an_array_and_keeps_the_prompts_scores(llm, zoo):
    conversations = np.array([[{"role": "user", "content": text}] for text in ("Hi", "Ho")])
    _, answer = llm.chat(conversations, "a", max_tokens=np.int64(1), prompt_logprobs=0)
    prompt = answer.choice["prompt_token_ids"]
    rows = reference_logprobs(zoo.model("llama"), zoo.adapter("llama", "all-r3"), prompt)
    scored = zip(answer.choice["prompt_logprobs"][1:], prompt[1:], strict=True)
    assert [entry[str(token)]["logprob"] for entry, token in scored] == pytest.approx(
        rows[range(len(rows)), prompt[1:]], abs=TOLERANCE
    )


@pytest.mark.slow
def test_with_tensor_parallelism(zoo):
    settings = {"dtype": "float32", "cache_memory": "8MiB", "device": "cpu"}
    with polyrank.LLM(zoo.model("llama"), tensor_parallel_size=2, **settings) as llm:
        llm.load("a", zoo.adapter("llama", "dora"))
        check(llm.generate([3, 4], "a", temperature=0)[0], zoo, "dora", [3, 4])


@pytest.mark.slow
def test_a_script_keeps_its_own_modules_whenever_it_imports_them_and_ends_its_ranks(zoo, tmp_path):
    for name in "lora", "worker", "cluster", "deploy":
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    (tmp_path / "script.py").write_text(f"""\
import sys
sys.path.append({str(ROOT)!r})
import lora, cluster, polyrank, psutil
llm = polyrank.LLM({str(zoo.model("llama"))!r}, cache_memory="8MiB", device="cpu")
import worker, deploy
print(*{{module.OWNER for module in (lora, cluster, worker, deploy)}})
print(llm.generate("a", guided_choice=["ok"])[0].text)
print(*(child.pid for child in psutil.Process().children(recursive=True)))
""")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=300)
    owner, text, *pids = printed.decode().split()
    assert (owner, text, len(pids) >= 2) == ("user", "ok", True)
    assert not alive(psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid)))
