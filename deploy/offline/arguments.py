"""Converts the arguments of `LLM.generate` and `LLM.chat` into the HTTP API's request bodies.

An argument of an unsupported or ambiguous shape raises `ValueError`.
"""

from typing import Any, NamedTuple

from cluster.api.fields import MAX_CHOICES, validated
from cluster.api.openai.schema import ChatBody, CompletionBody
from cluster.errors import InvalidRequestError
from cluster.types import Json

# Body fields that the caller may not pass as keywords, each with the hint for the error message.
RESERVED = {
    "model": "name an adapter with `adapter`",
    "prompt": "prompts are the first argument of `generate`",
    "messages": "conversations are the first argument of `chat`",
}


class Row(NamedTuple):
    """One prompt or conversation of a call, which is not yet validated."""

    key: str  # "prompt" or "messages"
    value: Any
    adapter: Any
    fields: Json

    @property
    def answers(self) -> int:
        """How many answers it has in the result, even if it fails."""
        n = self.fields.get("n")
        return n if type(n) is int and 0 < n <= MAX_CHOICES else 1

    def body(self, base: str) -> CompletionBody | ChatBody:
        """It asks for the token ids and logprobs that `polyrank.Answer` holds."""
        _check_fields(self.fields)
        if not isinstance(self.adapter, str | None):
            raise InvalidRequestError(f"an adapter is a name or None, not {self.adapter!r:.80}")
        fields = self.fields | {"return_token_ids": True, "stream": False}
        fields["model"] = base if self.adapter is None else self.adapter
        if self.key == "messages":
            return validated(ChatBody, {"logprobs": True} | fields | {self.key: self.value})
        return validated(CompletionBody, {"logprobs": 0} | fields | {self.key: [_text(self.value)]})


def rows_of(key: str, given: Any, adapter: Any, per_prompt: Any, fields: Json) -> list[Row]:
    """A flat list of integers is a single prompt, and a flat list of messages one conversation."""
    if key == "messages" and not isinstance(given, list):
        raise ValueError("conversations must be a list of messages, or a list of such lists")
    part = dict if key == "messages" else int
    is_one = not isinstance(given, list) or (given and isinstance(given[0], part))
    values = [given] if is_one else given
    _check_fields(fields)
    if not isinstance(adapter, str | list | None):
        raise ValueError("`adapter` takes a name, None, or a list with one for each prompt")
    names = adapter if isinstance(adapter, list) else [adapter] * len(values)
    if len(names) != len(values):
        raise ValueError(f"there are {len(names)} adapters for {len(values)} prompts")
    own = [None] * len(values) if per_prompt is None else per_prompt
    if not (isinstance(own, list) and all(isinstance(each, dict | None) for each in own)):
        raise ValueError("`per_prompt` takes a list with a dict of fields for each prompt")
    if len(own) != len(values):
        raise ValueError(f"`per_prompt` has {len(own)} items for {len(values)} prompts")
    each = zip(values, names, own, strict=True)
    return [Row(key, value, name, fields | (more or {})) for value, name, more in each]


def _check_fields(fields: Json) -> None:
    if taken := RESERVED.keys() & fields.keys():
        raise InvalidRequestError(f"`{min(taken)}` is not a field here; {RESERVED[min(taken)]}")
    if fields.get("stream"):
        raise InvalidRequestError("`stream` is not supported here")


def _text(value: Any) -> Any:
    """Unwrap a prompt that is given as a dict. Any other prompt is returned unchanged."""
    if not isinstance(value, dict):
        return value
    if value.keys() not in ({"prompt"}, {"prompt_token_ids"}):  # vLLM's TextPrompt, TokensPrompt
        raise InvalidRequestError(
            f"a prompt that is a dict must hold only prompt or prompt_token_ids, not {list(value)}"
        )
    if not isinstance(value.get("prompt_token_ids", []), list):
        raise InvalidRequestError("prompt_token_ids must be a list of token ids")
    return next(iter(value.values()))
