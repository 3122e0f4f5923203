"""Converts the arguments of `LLM.generate` and `LLM.chat` into HTTP API request bodies.

An argument of an unsupported or ambiguous shape raises `ValueError`.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from pydantic import BaseModel

from cluster.types import Json

# Body fields that the caller may not pass as keywords, each with the hint for the error message.
RESERVED = {
    "model": "name an adapter with `adapter`",
    "prompt": "prompts are the first argument of `generate`",
    "messages": "conversations are the first argument of `chat`",
}


def completion_bodies(prompts: object, adapter: object, fields: Json) -> list[Json]:
    """One `/v1/completions` body for each prompt. A flat list of integers is a single prompt."""
    given = _plain(prompts, "prompts")
    is_one = not isinstance(given, list) or (given and isinstance(given[0], int))
    return _bodies(
        "prompt", [[_prompt(prompt)] for prompt in ([given] if is_one else given)], adapter, fields
    )


def chat_bodies(conversations: object, adapter: object, fields: Json) -> list[Json]:
    """One `/v1/chat/completions` body for each conversation. A flat list of messages is one."""
    given = _plain(conversations, "conversations")
    if not isinstance(given, list):
        raise ValueError("conversations must be a list of messages, or a list of such lists")
    is_one = given and isinstance(given[0], dict)
    return _bodies("messages", [given] if is_one else given, adapter, fields)


def _bodies(key: str, values: list[Any], adapter: object, fields: Json) -> list[Json]:
    """One body for each value, which goes under `key`, with its adapter's name as `model`."""
    if taken := RESERVED.keys() & fields.keys():
        raise ValueError(f"`{min(taken)}` is not a field here; {RESERVED[min(taken)]}")
    if fields.get("stream"):
        raise ValueError("`stream` is not supported here")
    names = _plain(adapter, "adapter")
    names = names if isinstance(names, list) else [names] * len(values)
    if not all(isinstance(name, str | None) for name in names):
        raise ValueError(
            "`adapter` takes a name, None, or a list with one of those for each prompt"
        )
    if len(names) != len(values):
        raise ValueError(f"there are {len(names)} adapters for {len(values)} prompts")
    fields = {name: _plain(value, name, any_order=True) for name, value in fields.items()}
    return [fields | {key: value, "model": name} for value, name in zip(values, names, strict=True)]


def _prompt(value: Any) -> Any:
    """Unwrap a prompt that is given as a dict. Any other prompt is returned unchanged."""
    if not isinstance(value, dict):
        return value
    if value.keys() not in ({"prompt"}, {"prompt_token_ids"}):  # vLLM's TextPrompt, TokensPrompt
        raise ValueError(
            f"a prompt that is a dict must hold only prompt or prompt_token_ids, not {list(value)}"
        )
    if not isinstance(value.get("prompt_token_ids", []), list):
        raise ValueError("prompt_token_ids must be a list of token ids")
    return next(iter(value.values()))


def _plain(value: Any, name: str, any_order: bool = False) -> Any:
    """Convert to plain Python values: arrays and iterables to lists, NumPy scalars to numbers.

    Bytes and data frames are refused, and so are sets unless `any_order` is true, because iterating
    over them would not give what the caller meant. `name` is the argument's name, for the error.
    """
    if (
        isinstance(value, bytes | bytearray | memoryview)
        or hasattr(value, "columns")
        or (isinstance(value, Set) and not any_order)
    ):
        raise ValueError(f"{name} cannot be a {type(value).__name__}; give text or a list")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, BaseModel):  # such as a message of the `openai` client
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(item, name, any_order) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [item if type(item) is int else _plain(item, name, any_order) for item in value]
    return value
