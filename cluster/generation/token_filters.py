"""A request's `allowed_token_ids` and `bad_words`, in the engine's form."""

from dataclasses import replace

import numpy as np

from cluster.adapters.registry import ResolvedModel
from cluster.errors import InvalidRequestError
from cluster.generation.prompt import check_tokens
from cluster.generation.request import GenerationRequest
from worker.messages import SamplingParams

MAX_WORD_TOKENS = 32


def with_filters(
    sampling: SamplingParams, request: GenerationRequest, model: ResolvedModel
) -> SamplingParams:
    """Raises `InvalidRequestError` if some step might be left with no token to sample."""
    allowed = request.allowed_token_ids
    if allowed is None and not request.bad_words:
        return sampling
    param = "bad_words" if allowed is None else "allowed_token_ids"
    if request.is_constrained:
        raise InvalidRequestError(f"{param} cannot be combined with a constraint", param)
    # As in vLLM, a word is banned both at the start of a text and after a space.
    spellings = {space + word.lstrip() for word in request.bad_words for space in ("", " ")}
    words = {tuple(model.tokenizer.encode(text, False)) for text in spellings} - {()}
    if max(map(len, words), default=0) > MAX_WORD_TOKENS:
        raise InvalidRequestError(f"bad_words: one has over {MAX_WORD_TOKENS} tokens", "bad_words")
    check_tokens((token for word in words for token in word), model, "bad_words")
    suppressed = sampling.suppressed.union(word[0] for word in words if len(word) == 1)
    sampling = replace(
        sampling, suppressed=suppressed, bad_words=tuple(word for word in words if len(word) > 1)
    )
    if allowed is None:
        return sampling
    check_tokens(allowed, model, param)
    banned = {*suppressed, *sampling.suppressed_first, *(word[-1] for word in words)}
    if banned.union(sampling.stop_tokens if sampling.min_tokens else ()).issuperset(allowed):
        raise InvalidRequestError(f"other fields ban every token of {param}", param)
    bits = np.zeros(model.vocabulary_size, bool)
    bits[list(allowed)] = True
    return replace(sampling, allowed=np.packbits(bits, bitorder="little").tobytes())
