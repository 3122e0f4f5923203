"""The error of each number type and quantization on SmolLM2: `python -m benchmarks.accuracy`.

Each example adapter, and the base, answers some questions in transformers + PEFT in float32. The
engine then scores those answers, and its log-probabilities are compared with theirs.
"""

from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from deploy.bench.workload import MODEL
from lora.checkpoint.files import checked_digest, read_plan
from lora.memory.page_plan import PagePlan
from worker.config import GIB, EngineConfig
from worker.engine import Engine
from worker.messages import Adapter, Request, SamplingParams
from worker.rank_plan import RankPlan
from worker.weights.checkpoint import Checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples" / "adapters"
QUESTIONS = "Why is the sky blue?", "How do I boil an egg?", "What is a prime number?"
ANSWER_TOKENS, BEST = 48, 5
SETTINGS: list[dict[str, Any]] = [
    *({"dtype": dtype} for dtype in ("float32", "auto", "bfloat16")),
    *({"quantization": method} for method in ("fp8", "nf4", "nf4-double")),
    {"kv_cache_dtype": "fp8"},
]


class ReferenceAnswer(NamedTuple):
    adapter: Path | None
    tokens: list[int]  # the prompt's too
    logprobs: Tensor  # [the answer's tokens, vocabulary]


def reference_answers(adapter: Path | None) -> list[ReferenceAnswer]:
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    answers = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        made = model.generate(**prompt, max_new_tokens=ANSWER_TOKENS, **options)
        logprobs = torch.cat(made.logits).log_softmax(1)
        answers.append(ReferenceAnswer(adapter, made.sequences[0].tolist(), logprobs))
    return answers


def compare(settings: dict[str, Any], answers: list[ReferenceAnswer]) -> tuple[Tensor, Tensor]:
    """The errors of the `BEST` tokens at each position, and whether the first is PEFT's."""
    plan = RankPlan(EngineConfig(MODEL, cache_memory=GIB // 4, **settings))
    engine, errors, agrees = Engine(plan, Checkpoint.checked(MODEL, plan.spec)), [], []
    for index, (folder, tokens, expected) in enumerate(answers):
        adapter = None
        if folder:
            pages = PagePlan(read_plan(folder, plan.spec.lora_targets), plan.layout).pages
            adapter = Adapter(checked_digest(folder), str(folder), pages)
        engine.submit(Request(str(index), tokens, adapter, SamplingParams(1, prompt_logprobs=BEST)))
        while not (outputs := engine.step()):
            wait(engine.wakeups, timeout=0.01)
        scores = (outputs[0].prompt_logprobs or [])[-len(expected) :]
        for score, row in zip(scores, expected, strict=True):
            errors += [abs(logprob - float(row[token])) for token, logprob in score.top]
            agrees.append(score.top[0][0] == int(row.argmax()))
    return torch.tensor(errors), torch.tensor(agrees).float()


if __name__ == "__main__":
    adapters = None, *(EXAMPLES / name for name in ("emoji", "json", "pirate"))
    found = [answer for adapter in adapters for answer in reference_answers(adapter)]
    print(
        f"{sum(len(own.logprobs) for own in found)} positions: mean error, largest, same best token"
    )
    for own in SETTINGS:
        error, same = compare(own, found)
        print(f"{own!s:<34}{error.mean():10.2g}{error.max():10.2g}{same.mean():8.1%}", flush=True)
