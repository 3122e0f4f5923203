"""Parses `generation_config.json`: the fields that Polyrank applies, and those it cannot."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

FILE = "generation_config.json"
UNSET_MAX_LENGTH = 20  # transformers' default, which old configs write out; treated as unset

# Fields that change the output of transformers' `generate` but are not implemented here. Each maps
# to the value at which it has no effect.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": None,
    "guidance_scale": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "sequence_bias": [], "force_words_ids": [], "constraints": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "token_healing": False,
    "exponential_decay_length_penalty": None, "watermarking_config": None, "max_time": None,
}  # fmt: skip
# Likewise, but these matter only when `do_sample` is true.
UNSUPPORTED_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}

Tokens = list[NonNegativeInt]


class SamplingDefaults(BaseModel):
    """Sampling parameters that `generation_config.json` may preset and a request may override."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class GenerationConfig(SamplingDefaults):
    """A model's or an adapter's generation settings. Unsupported fields are kept as extras."""

    model_config = ConfigDict(extra="allow", frozen=True)

    do_sample: bool | None = None
    stop_strings: str | list[str] = []
    suppress_tokens: Tokens = []
    begin_suppress_tokens: Tokens = []
    bad_words_ids: list[Tokens] = []
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    max_new_tokens: NonNegativeInt | None = None
    max_length: NonNegativeInt = UNSET_MAX_LENGTH

    def updated(self, fields: dict[str, Any]) -> Self:
        """A copy, overridden by the known, non-null entries of `fields`. Raises `ValueError`."""
        known = {*type(self).model_fields, *UNSUPPORTED, *UNSUPPORTED_SAMPLING}
        given = {
            name: value for name, value in fields.items() if name in known and value is not None
        }
        try:
            return self.model_validate(self.model_dump() | given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{FILE}: {problem['loc'][0]}: {problem['msg']}") from error

    @property
    def unsupported(self) -> list[str]:
        """The names of the unsupported fields that are set to a value that has an effect."""
        neutral = UNSUPPORTED | (UNSUPPORTED_SAMPLING if self.do_sample else {})
        extra = self.model_extra or {}
        names = [name for name, value in extra.items() if value != neutral.get(name, value)]
        has_phrases = any(len(word) > 1 for word in self.bad_words_ids)
        return names + ["bad_words_ids of several tokens"] * has_phrases

    @property
    def sampling(self) -> dict[str, Any]:
        """Default sampling parameters, by request field. `do_sample: false` means greedy."""
        presets = self.model_dump(include=set(SamplingDefaults.model_fields), exclude_none=True)
        return presets | ({"temperature": 0.0} if self.do_sample is False else {})

    @property
    def stops(self) -> list[str]:
        stops = [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings
        return list(filter(None, stops))

    def suppressed(self, stop_tokens: frozenset[int]) -> set[int]:
        """The token ids that may never be generated.

        As in transformers, `bad_words_ids` cannot ban one of `stop_tokens`.
        """
        words = {word[0] for word in self.bad_words_ids if len(word) == 1}
        return {*self.suppress_tokens, *(words - stop_tokens)}

    def min_tokens(self, prompt_length: int) -> int:
        """The default minimum number of output tokens, for a prompt of this length."""
        if self.min_new_tokens is not None:
            return self.min_new_tokens
        return max(self.min_length - prompt_length, 0)

    def max_tokens(self, prompt_length: int) -> int | None:
        """The default maximum number of output tokens, or `None` if the config sets no limit."""
        if self.max_new_tokens:
            return self.max_new_tokens
        is_set = self.max_length != UNSET_MAX_LENGTH and self.max_length > prompt_length
        return self.max_length - prompt_length if is_set else None


def check_overrides(fields: dict[str, Any]) -> None:
    """Raises `ValueError` unless all of `--override-generation-config` can be obeyed."""
    unknown = fields.keys() - {*GenerationConfig.model_fields, *UNSUPPORTED, *UNSUPPORTED_SAMPLING}
    if names := [*sorted(unknown), *GenerationConfig().updated(fields).unsupported]:
        raise ValueError(f"--override-generation-config sets {names[0]}, which is not supported")
