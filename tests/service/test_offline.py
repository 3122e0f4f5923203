"""`polyrank.LLM`, as a script uses it."""

import asyncio
import subprocess
import sys

import psutil
import pytest

import polyrank
from tests.service.live import ROOT, alive, eventually, shadowing_folder
from tests.tiny import TOLERANCE, byte_tokenizer, random_prompt, reference_logprobs


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def llm(zoo, state_dir):
    modules = {"a": zoo.adapter("llama", "all-r3")}
    settings = {"dtype": "float32", "cache_memory": "8MiB", "max_num_seqs": 2, "device": "cpu"}
    settings |= {"state_dir": str(state_dir), "state_grace": 2}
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
        ({"adapter": ["a"]}, "1 adapters for 2"), ({"max_tokens": 511}, "pass the limit"),
    ],
)  # fmt: skip
def test_bad_input_names_its_cause_and_harms_no_later_call(llm, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate(["a", "bc"], **arguments)
    assert llm.generate("a", guided_choice=["ok"])[0].text == "ok"


def test_a_script_beside_a_users_worker_py_ends_its_ranks(zoo, tmp_path):
    (shadowing_folder(tmp_path) / "script.py").write_text(f"""\
import sys
sys.path.append({str(ROOT)!r})
import polyrank, psutil
llm = polyrank.LLM({str(zoo.model("llama"))!r}, cache_memory="8MiB", device="cpu")
print(llm.generate("a", guided_choice=["ok"])[0].text, psutil.Process().children()[0].pid)
""")
    command = [sys.executable, "script.py"]
    text, pid = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300).split()
    assert text == "ok"
    assert not (psutil.pid_exists(int(pid)) and alive([psutil.Process(int(pid))]))
