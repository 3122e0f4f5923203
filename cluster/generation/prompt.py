"""From a rendered prompt to its tokens and images, within the model's limits."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from cluster.adapters.registry import ResolvedModel
from cluster.errors import ContextLengthError, InvalidRequestError
from cluster.generation.request import GenerationRequest
from worker.messages import Image, Request, SamplingParams

MAX_TRUNCATED = 4_000_000  # characters of a text that is tokenized only to be truncated


class Rendered(NamedTuple):
    """A prompt as text or tokens. With images, it has a function that finds them in its tokens."""

    prompt: str | list[int]
    is_chat: bool = False
    find_images: Callable[[list[int]], tuple[Image, ...]] | None = None


def tokenized(
    rendered: Rendered, request: GenerationRequest, model: ResolvedModel, room: int
) -> tuple[list[int], tuple[Image, ...]]:
    """`room` is the most tokens of prompt and output together. Raises `InvalidRequestError`."""
    prompt, param = rendered.prompt, "messages" if rendered.is_chat else "prompt"
    fitting, most = room - (not request.pooling), request.truncate_prompt_tokens
    if most == -1:
        most = max(1, min(fitting, room - (request.max_tokens or 0)))
    if most and rendered.find_images:
        raise InvalidRequestError("a prompt with images cannot be truncated", param)
    if isinstance(prompt, str):
        longest = max(room * model.tokenizer.longest_token, MAX_TRUNCATED if most else 0)
        if len(prompt) > longest:  # not worth tokenizing
            raise ContextLengthError(room, "The prompt is longer than that.", param)
        special = request.add_special_tokens and not rendered.is_chat
        if request.pooling:
            prompt = model.tokenizer.encode_whole(prompt, special, most, request.truncation_side)
        else:
            prompt = model.tokenizer.encode(prompt, special)
    if most:
        prompt = prompt[-most:] if request.truncation_side == "left" else prompt[:most]
    if not prompt:
        raise InvalidRequestError("the prompt is empty", param)
    if len(prompt) > fitting:
        cause = f"The prompt has {len(prompt)} tokens" + ", and the output needs one" * (
            room > fitting
        )
        raise ContextLengthError(room, f"{cause}.", param)
    check_tokens(prompt, model, param)
    return prompt, rendered.find_images(prompt) if rendered.find_images else ()


def engine_request(
    request: GenerationRequest, index: int, tokens: list[int], model: ResolvedModel,
    sampling: SamplingParams, **fields: Any,
) -> Request:  # fmt: skip
    """What the engine is asked for one choice. `fields` are further ones of `Request`."""
    # Without the scope, `cached_tokens` would tell one caller what another has asked.
    salt, tenant = f"{request.cache_scope}:{request.cache_salt}", request.tenant
    return Request(
        f"{request.id}-{index}", tokens, model.adapter, sampling, request.priority, salt,
        tenant=tenant.name, weight=tenant.weight, name=model.name, **fields,
    )  # fmt: skip


def check_tokens(tokens: Iterable[int], model: ResolvedModel, param: str) -> None:
    """Raises `InvalidRequestError` for a token that has no embedding row."""
    if (highest := max(tokens, default=0)) >= model.vocabulary_size:
        is_known = highest < model.tokenizer.size
        spelt = f", {model.tokenizer.piece(highest)!r:.80}," if is_known else ""
        message = f"token {highest}{spelt} is outside the vocabulary of {model.vocabulary_size}"
        cause = "; the weights have no row for it" * is_known
        raise InvalidRequestError(f"{param}: {message}{cause}", param)
