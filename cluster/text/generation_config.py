"""The fields of `generation_config.json` that we obey, and those that we cannot."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

FILE = "generation_config.json"
UNSET_MAX_LENGTH = 20  # transformers' own default, which old configs spell out

# Fields that change `generate`'s tokens and have no counterpart here, with their neutral values.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": None,
    "guidance_scale": 1, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1, "sequence_bias": [], "force_words_ids": [], "constraints": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "token_healing": False,
    "exponential_decay_length_penalty": None, "watermarking_config": None, "max_time": None,
}  # fmt: skip
UNSUPPORTED_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}

Tokens = list[NonNegativeInt]


class Defaults(BaseModel):
    """The sampling fields that `generation_config.json` may preset, and a request override."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class GenerationConfig(Defaults):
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
        """With those of a file's fields that are set. Raises `ValueError`."""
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
        neutral = UNSUPPORTED | (UNSUPPORTED_SAMPLING if self.do_sample else {})
        extra = self.model_extra or {}
        names = [name for name, value in extra.items() if value != neutral.get(name, value)]
        has_phrases = any(len(word) > 1 for word in self.bad_words_ids)
        return names + ["bad_words_ids of several tokens"] * has_phrases

    @property
    def sampling(self) -> dict[str, Any]:
        """The defaults of a request's fields of the same names."""
        presets = self.model_dump(include=set(Defaults.model_fields), exclude_none=True)
        return presets | ({"temperature": 0.0} if self.do_sample is False else {})

    @property
    def stops(self) -> list[str]:
        stops = [self.stop_strings] if isinstance(self.stop_strings, str) else self.stop_strings
        return list(filter(None, stops))

    def suppressed(self, stop_tokens: frozenset[int]) -> set[int]:
        """As in transformers, a bad word cannot ban a token that ends the answer."""
        words = {word[0] for word in self.bad_words_ids if len(word) == 1}
        return {*self.suppress_tokens, *(words - stop_tokens)}

    def least_tokens(self, prompt_length: int) -> int:
        if self.min_new_tokens is not None:
            return self.min_new_tokens
        return max(self.min_length - prompt_length, 0)

    def most_tokens(self, prompt_length: int) -> int | None:
        if self.max_new_tokens:
            return self.max_new_tokens
        is_set = self.max_length != UNSET_MAX_LENGTH and self.max_length > prompt_length
        return self.max_length - prompt_length if is_set else None
