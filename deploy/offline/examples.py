"""The held-out data of `polyrank eval`: reading its lines, and choosing the tokens to score."""

import json
from dataclasses import replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

from cluster.api.fields import validated
from cluster.api.openai.schema import ChatBody
from cluster.text.chat import Conversation
from cluster.text.tokenizer import Tokenizer

FORMS = "it needs text, or prompt and completion, or messages that end with the assistant's answer"


class Example(NamedTuple):
    """One line. The tokens of `whole` are scored from where they leave those of `prompt`."""

    line: int
    prompt: str | Conversation
    whole: str | Conversation

    def tokens(self, tokenizer: Tokenizer) -> tuple[list[int], int]:
        """Its tokens, and the position of the first to score. It blocks while a template runs."""
        prompt, whole = (
            tokenizer.encode(own, True)
            if isinstance(own, str)
            else tokenizer.encode(own.render(tokenizer), False)
            for own in (self.prompt, self.whole)
        )
        return whole, max(1, sum(takewhile(bool, map(eq, prompt, whole))))


def read_examples(path: Path) -> list[Example]:
    """Read a file of JSON lines. Raises `ValueError` with the number of the first bad one."""
    examples = []
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            try:
                examples += [_example(number, json.loads(text.encode()))] if text.strip() else []
            except UnicodeError as error:
                raise ValueError(f"line {number} of {path} is not UTF-8") from error
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply")
                raise ValueError(f"line {number} of {path} is not valid JSON: {cause}") from error
            except ValueError as error:
                raise ValueError(f"line {number} of {path}: {error}") from error
    if not examples:
        raise ValueError(f"{path} has no examples")
    return examples


def _example(number: int, fields: Any) -> Example:
    match fields:
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Example(number, prompt, prompt + completion)
        case {"prompt": [_, *_] as prompt, "completion": [_, *_] as completion}:
            return _chat(number, fields, prompt, completion)
        case {"messages": [*prompt, {"role": "assistant"} as answer]} if prompt:
            return _chat(number, fields, prompt, [answer])
        case {"text": str(text)} if not fields.get("messages"):
            return Example(number, "", text)
    raise ValueError(FORMS)


def _chat(number: int, fields: Any, prompt: list[Any], completion: list[Any]) -> Example:
    options = {name: fields.get(name) for name in ("tools", "chat_template_kwargs")}
    asked, whole = (
        validated(ChatBody, {"model": "any", "messages": messages} | options).conversation()
        for messages in (prompt, [*prompt, *completion])
    )
    if whole.image_urls:
        raise ValueError("images cannot be scored")
    return Example(number, asked, replace(whole, add_generation_prompt=False))
