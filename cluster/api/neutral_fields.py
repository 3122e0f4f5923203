"""Fields of OpenAI, vLLM and SGLang that Polyrank lacks, but that clients send all the same."""

from typing import Any

from pydantic import BaseModel, model_validator

# These do not bear on the answer, whatever their value.
WITHOUT_EFFECT = frozenset({
    "data_parallel_rank", "guided_decoding_backend", "log_metrics", "metadata", "no_logs",
    "output_kind", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "rid", "routed_experts_prompt_start",
    "safety_identifier", "service_tier", "store", "stream_interval", "user", "verbosity",
})  # fmt: skip
# These have no effect at this value. With another, they are refused as unknown.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys((
        "add_special_tokens", "background", "early_stopping", "flat_logprobs", "require_reasoning",
        "return_bytes", "return_cached_tokens_details", "return_entropy", "return_hidden_states",
        "return_prompt_text", "return_routed_experts", "use_beam_search",
    ), False),
    **dict.fromkeys(("detokenize", "spaces_between_special_tokens", "stream_reasoning"), True),
    **dict.fromkeys(("custom_logit_processor", "extra_key", "suffix"), ""),
    **{name: [] for name in ("functions", "logits_processors", "stop_regex", "token_ids_logprob")},
    **{name: {} for name in (
        "custom_params", "extra_args", "kv_transfer_params", "media_io_kwargs",
        "mm_processor_kwargs", "session_params", "vllm_xargs",
    )},
    "best_of": 1, "embed_dtype": "float32", "endianness": "native", "function_call": "none",
    "length_penalty": 1, "modalities": ["text"], "truncation": "disabled",
}  # fmt: skip


class DropsNeutralFields(BaseModel):
    """A body that takes those fields, unless it has its own of that name."""

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        dropped = {name for name in NEUTRAL.keys() & fields.keys() if fields[name] == NEUTRAL[name]}
        dropped = (dropped | WITHOUT_EFFECT) - cls.model_fields.keys()
        return {name: value for name, value in fields.items() if name not in dropped}
