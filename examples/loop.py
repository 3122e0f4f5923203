"""One server samples from a policy adapter and scores with a reward adapter, as the policy learns.

Start a server of SmolLM2 with `make serve`, then run `python examples/loop.py [URL]`. This script
is the trainer. Its reward adapter learns to prefer a pirate's answers. Its policy begins as a weak
pirate, and each round trains it on the best sample for each question.
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from openai import OpenAI
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = "What is a cat?", "Why is the sea salty?", "What do bees make?"
PIRATE = Path(__file__).parent / "adapters" / "pirate"
SAMPLES, MAX_TOKENS, ROUNDS = 6, 8, 2
Rollout = tuple[list[int], list[int]]  # a prompt's tokens, and an answer's


def sample(client: OpenAI, model: str) -> list[Rollout]:
    rollouts: list[Rollout] = []
    for question in QUESTIONS:
        messages: Any = [{"role": "user", "content": question}]
        answer = client.chat.completions.create(
            model=model, messages=messages, n=SAMPLES, max_tokens=MAX_TOKENS, temperature=1, seed=0,
            extra_body={"return_token_ids": True},
        ).model_dump()  # fmt: skip
        rollouts += [(answer["prompt_token_ids"], own["token_ids"]) for own in answer["choices"]]
    return rollouts


def score(client: OpenAI, rollouts: list[Rollout]) -> list[float]:
    tokens = [prompt + answer for prompt, answer in rollouts]
    answer: Any = client.post(
        "/classify", body={"model": "reward", "input": tokens}, cast_to=object
    )
    return [item["probs"][1] for item in answer["data"]]


def upload(client: OpenAI, name: str, adapter: Any) -> str:
    """Returns the new version's digest. The server needs no disk in common with the trainer."""
    with tempfile.TemporaryDirectory() as folder:
        adapter.save_pretrained(folder)
        files = [("file", (path.name, path.read_bytes())) for path in Path(folder).iterdir()]
    form: Any = {"headers": {"Content-Type": "multipart/form-data"}}
    card: Any = client.put(f"/adapters/{name}", files=files, options=form, cast_to=object)
    return str(card["digest"])


def train(adapter: Any, examples: list[tuple[list[int], list[int]]], rate: float) -> None:
    """One step for each pair of tokens and labels."""
    optimizer = torch.optim.Adam([own for own in adapter.parameters() if own.requires_grad], rate)
    for tokens, labels in examples:
        adapter(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def reward_adapter(chosen: list[Rollout], rejected: list[Rollout]) -> Any:
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype="float32")
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["o_proj"], layers_to_transform=[29])
    reward = get_peft_model(base, config)
    pairs = zip(rejected, chosen, strict=True)
    train(reward, [(p + a, [label]) for pair in pairs for label, (p, a) in enumerate(pair)], 1e-3)
    return reward


def main(url: str = "http://127.0.0.1:8000") -> None:
    torch.manual_seed(0)
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    upload(client, "reward", reward_adapter(sample(client, "pirate"), sample(client, MODEL)))
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    policy = PeftModel.from_pretrained(base, PIRATE, is_trainable=True)
    for name, weight in policy.named_parameters():
        weight.data *= 0.5 if "lora_B" in name else 1
    for version in range(ROUNDS + 1):
        digest = upload(client, "policy", policy)
        rewards = score(client, rollouts := sample(client, "policy"))
        print(f"version {version} ({digest[:12]}): mean reward {mean(rewards):.2f}")
        if version < ROUNDS:
            groups = (range(first, first + SAMPLES) for first in range(0, len(rewards), SAMPLES))
            best = (rollouts[max(group, key=rewards.__getitem__)] for group in groups)
            train(policy, [(p + a, [-100] * len(p) + a) for p, a in best], 2e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])
