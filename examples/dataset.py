"""Push a dataset with an adapter column through `polyrank.LLM` with Ray Data.

Run `python examples/dataset.py [MODEL ADAPTERS_DIR]`. It joins the Ray cluster at `RAY_ADDRESS`, or
else starts one.
"""

import json
import sys
from pathlib import Path
from typing import Any

import ray

import polyrank

QUESTIONS = "What is the capital of France?", "Tell me about the moon."


class Answerer:
    """Each of Ray Data's actors has an engine of its own."""

    def __init__(self, model: str, adapters: str) -> None:
        self._llm = polyrank.LLM(model, lora_dir=adapters, cache_memory="256MiB")

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": text}] for text in batch["question"]]
        answers = self._llm.chat(
            conversations, batch["adapter"], max_tokens=24, temperature=0, on_error="return",
            use_tqdm=False,
        )  # fmt: skip
        return batch | {
            "answer": [answer.text for answer in answers],
            "error": [answer.error or "" for answer in answers],
        }


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    adapters: str = str(Path(__file__).absolute().parent / "adapters"),
) -> None:
    names = "pirate", "json", None, "misspelt"  # `None` is the base model
    rows = [{"question": text, "adapter": name} for text in QUESTIONS for name in names]
    answered = ray.data.from_items(rows).map_batches(
        Answerer,
        fn_constructor_args=(model, adapters),
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=256,
        num_cpus=1,  # on GPUs, give num_gpus too
    )
    for row in answered.iter_rows():
        print(json.dumps(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
