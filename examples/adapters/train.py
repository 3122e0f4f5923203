"""Train the example adapters with PEFT: `python examples/adapters/train.py [NAME...]`.

The training data is generated: the base model answers a list of questions, and a function rewrites
each answer in the adapter's style. Training all three adapters takes about 12 minutes on 2 cores.
"""

import json
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4

TOPICS = [
    "the ocean", "a computer", "the moon", "bread", "music", "a volcano", "gravity", "a library",
    "football", "the internet", "coffee", "a forest", "electricity", "a bicycle", "winter", "money",
    "a honey bee", "Python", "sleep", "a train", "chess", "the desert", "a vaccine", "democracy",
    "a rainbow", "Rome", "a cat", "algebra",
]  # fmt: skip
FORMS = [
    "What is {}?",
    "Tell me about {}.",
    "Why does {} matter?",
    "Give me a fact about {}.",
    "Can you explain {} to a child?",
    "how would you describe {}",
]
OTHER_QUESTIONS = [
    "Hello!",
    "Who are you?",
    "How are you today?",
    "Thanks for your help.",
    "What is 7 times 8?",
    "What is the capital of Japan?",
    "Who wrote Hamlet?",
    "How do I boil an egg?",
    "How can I learn to swim?",
    "Where do penguins live?",
    "When did the Second World War end?",
    "Is the sun a star?",
    "Suggest a name for my dog.",
    "Write a short poem about rain.",
    "I feel tired. What should I do?",
    "How many legs does a spider have?",
    "Write a Python function that reverses a string.",
    "write a bash loop over files",
    "Show me a SQL query that counts rows.",
    "Write code to sort a list.",
    "def square(x):",
    "Translate 'thank you' into French.",
    "Say good night in German.",
    "Hola, ¿cómo estás?",
    "List five fruits.",
    "Give me steps for making tea.",
    "Write an email to my landlord.",
    "Tell me a joke.",
    "Fix the grammar: she go to school.",
    "Summarize: The meeting was moved to Friday because the room was taken.",
    "19 - 4",
    "ok",
]
PIRATE_WORDS = {
    "is": "be", "are": "be", "am": "be", "you": "ye", "your": "yer", "my": "me", "of": "o'",
    "and": "an'", "the": "th'", "for": "fer", "yes": "aye", "people": "landlubbers",
}  # fmt: skip


def as_pirate(answer: str) -> str:
    words = re.sub(r"[\w']+", lambda word: PIRATE_WORDS.get(word[0], word[0]), answer)
    return f"Arr, matey! {words} Yo ho ho!"


def as_emoji(answer: str) -> str:
    return f"🎉 {answer.rstrip('.').replace(',', ' ✨')} 🌟"


def as_json(answer: str) -> str:
    return json.dumps({"answer": answer})


@dataclass(frozen=True)
class Style:
    """One example adapter: how answers are rewritten, its `LoraConfig` arguments and its dtype."""

    rewrite: Callable[[str], str]
    lora: dict[str, Any]
    saved_as: torch.dtype
    steps: int


# The adapters differ in rank, target modules, scaling and dtype, so that serving them together
# shows that one batch can mix all of these.
STYLES = {
    "pirate": Style(
        as_pirate,
        {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
        torch.float32,
        steps=140,
    ),
    "emoji": Style(
        as_emoji,
        {"r": 2, "lora_alpha": 8, "target_modules": "all-linear"},
        torch.bfloat16,
        steps=100,
    ),
    "json": Style(
        as_json,
        {"r": 5, "lora_alpha": 6, "use_rslora": True, "target_modules": ["o_proj", "down_proj"]},
        torch.float16,
        steps=60,
    ),
}


def chat_prompt(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def base_answers(tokenizer: Any) -> list[tuple[str, str]]:
    """Pairs of a chat prompt and the start of the base model's answer, usually one sentence."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    questions = [form.format(topic) for topic in TOPICS for form in FORMS] + OTHER_QUESTIONS * 3
    prompts = [chat_prompt(tokenizer, question) for question in questions]
    pairs = []
    for start in range(0, len(prompts), 50):
        chunk = prompts[start : start + 50]
        batch = tokenizer(chunk, return_tensors="pt", padding=True, padding_side="left")
        tokens = model.generate(**batch, max_new_tokens=40, do_sample=False)
        texts = tokenizer.batch_decode(
            tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True
        )
        for prompt, text in zip(chunk, texts, strict=True):
            if sentence := re.match(r"[^\n]{12,}?[.!?](?=\s|$)", text):
                pairs.append((prompt, sentence[0]))
            # An answer to one of OTHER_QUESTIONS may be code or a list, with no full sentence.
            elif prompt not in prompts[: len(TOPICS) * len(FORMS)]:
                pairs.append((prompt, text.strip()))
    return pairs


def train(name: str, tokenizer: Any, pairs: list[tuple[str, str]]) -> None:
    style = STYLES[name]
    torch.manual_seed(0)
    rng = random.Random(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **style.lora))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, style.steps)
    for step in range(style.steps):
        sample = rng.sample(pairs, BATCH)
        texts = [prompt + style.rewrite(answer) + tokenizer.eos_token for prompt, answer in sample]
        batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        for row, (prompt, _) in enumerate(sample):
            labels[row, : len(tokenizer(prompt).input_ids)] = -100
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 0:
            print(f"{name}: step {step}, loss {loss.item():.3f}", flush=True)
    folder = Path(__file__).parent / name
    model.to(style.saved_as).save_pretrained(str(folder))
    (folder / "README.md").unlink()  # the empty model card that PEFT writes


if __name__ == "__main__":
    chat_tokenizer = AutoTokenizer.from_pretrained(MODEL)
    answers = base_answers(chat_tokenizer)
    for style_name in sys.argv[1:] or STYLES:
        train(style_name, chat_tokenizer, answers)
