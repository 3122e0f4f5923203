"""One server samples from a policy adapter and scores with a reward adapter, as the policy learns.

Start a server of SmolLM2 with `make serve`, then run `python examples/loop.py [URL]`. This script
is the trainer. The reward adapter learns to prefer short answers, and each round trains the policy
on the best sample for each question.
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = "What is a cat?", "Why is the sea salty?", "What do bees make?"
SAMPLES, MAX_TOKENS, ROUNDS = 6, 32, 2
Rollout = tuple[list[int], list[int]]  # a prompt's tokens, and an answer's


def sample(client: OpenAI, model: str) -> list[Rollout]:
    rollouts: list[Rollout] = []
    for question in QUESTIONS:
        messages: Any = [{"role": "system", "content": ""}, {"role": "user", "content": question}]
        answer = client.chat.completions.create(
            model=model, messages=messages, n=SAMPLES, max_tokens=MAX_TOKENS, temperature=1, seed=0,
            extra_body={"return_token_ids": True},
        ).model_dump()  # fmt: skip
        rollouts += [(answer["prompt_token_ids"], own["token_ids"]) for own in answer["choices"]]
    return rollouts


def score(client: OpenAI, rollouts: list[Rollout]) -> list[float]:
    tokens = [prompt + answer for prompt, answer in rollouts]
    body = {"model": "reward", "input": tokens, "use_activation": False}
    answer: Any = client.post("/classify", body=body, cast_to=object)
    return [item["probs"][0] for item in answer["data"]]


def upload(client: OpenAI, name: str, adapter: Any) -> str:
    """Returns the new version's digest. The server needs no disk in common with the trainer."""
    with tempfile.TemporaryDirectory() as folder:
        adapter.save_pretrained(folder)
        files = [("file", (path.name, path.read_bytes())) for path in Path(folder).iterdir()]
    form: Any = {"headers": {"Content-Type": "multipart/form-data"}}
    card: Any = client.put(f"/adapters/{name}", files=files, options=form, cast_to=object)
    return str(card["digest"])


def with_lora(base: Any, task: str) -> tuple[Any, torch.optim.Optimizer]:
    config = LoraConfig(task_type=task, target_modules=["o_proj"], layers_to_transform=[27, 28, 29])
    adapter = get_peft_model(base, config)
    return adapter, torch.optim.Adam([p for p in adapter.parameters() if p.requires_grad], 5e-3)


def train_reward(rollouts: list[Rollout]) -> Any:
    """A stand-in for a reward model that was trained on preferences."""
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype="float32")
    reward, optimizer = with_lora(base, "SEQ_CLS")
    for prompt, answer in rollouts:
        brevity = torch.tensor([1 - len(answer) / MAX_TOKENS])
        reward(input_ids=torch.tensor([prompt + answer]), labels=brevity).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return reward


def main(url: str = "http://127.0.0.1:8000") -> None:
    torch.manual_seed(0)
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    upload(client, "reward", train_reward(sample(client, MODEL)))
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    policy, optimizer = with_lora(base, "CAUSAL_LM")
    for version in range(ROUNDS + 1):
        digest = upload(client, "policy", policy)
        rewards = score(client, rollouts := sample(client, "policy"))
        length = mean(len(answer) for _, answer in rollouts)
        print(f"version {version} ({digest[:12]}): reward {mean(rewards):.2f}, {length:.1f} tokens")
        for first in range(0, len(rollouts), SAMPLES) if version < ROUNDS else ():
            prompt, answer = rollouts[max(range(first, first + SAMPLES), key=rewards.__getitem__)]
            labels = torch.tensor([[-100] * len(prompt) + answer])
            policy(input_ids=torch.tensor([prompt + answer]), labels=labels).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
