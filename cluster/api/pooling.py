"""The dialects of pooling: OpenAI's embeddings, and vLLM's and SGLang's routes."""

import base64
import time
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from cluster.api.encoder import Encoder
from cluster.api.fields import CacheSalt, LoraPath, Priority, Prompts, Truncation, for_each
from cluster.api.neutral_fields import DropsNeutralFields
from cluster.api.openai.schema import ConversationFields
from cluster.errors import InvalidRequestError
from cluster.generation.events import ChoiceOutput, Events
from cluster.generation.request import GenerationRequest, Pooling, PoolingTask
from cluster.types import Json

# The form of the answer. "sglang" is that of its native routes.
Form = Literal["embedding", "classify", "pooling", "sglang"]
TASKS: dict[Form, PoolingTask] = {"embedding": "embed", "classify": "classify"}


class PoolingBody(ConversationFields, DropsNeutralFields):
    model: str | None = None
    lora_path: LoraPath = None
    input: Prompts | None = None
    text: Prompts | None = None  # this and the next are SGLang's names for `input`
    input_ids: Prompts | None = None
    task: PoolingTask | None = None
    add_special_tokens: bool | None = None  # by default, only to a text
    add_generation_prompt: bool = False
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    normalize: bool | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    priority: Priority = 0
    cache_salt: CacheSalt = ""
    _is_batch: bool = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _has_one_input(cls, fields: Any, validate: Any) -> Self:
        own: Self = validate(fields)
        if sum(map(bool, (own.input, own.text, own.input_ids, own.messages))) != 1:
            raise ValueError("give one of input, messages, text and input_ids")
        if own.messages and own.add_special_tokens:
            raise ValueError("add_special_tokens cannot be combined with messages")
        sent = fields.get("text") or fields.get("input_ids")
        own._is_batch = isinstance(sent, list) and not isinstance(sent[0], int)
        return own

    @property
    def is_sglang(self) -> bool:
        return bool(self.text or self.input_ids)

    def decode(self, form: Form, base_model: str) -> GenerationRequest:
        prompts: list[Any] = self.input or self.text or self.input_ids or [self.conversation()]
        if (task := TASKS.get(form, self.task)) != (self.task or task):
            raise InvalidRequestError(f"this route has the task {task}; use /pooling", "task")
        # SGLang's native routes give a reward as the head does. vLLM counts normalizing as an
        # activation.
        activates = self.use_activation if form != "sglang" else bool(self.use_activation)
        normalize = self.use_activation if self.normalize is None else self.normalize
        return GenerationRequest(
            id=f"pool-{uuid.uuid4().hex}",
            model=self.model or base_model,
            lora_paths=for_each(self.lora_path, prompts),
            prompts=prompts,
            add_special_tokens=self.add_special_tokens is not False,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            pooling=Pooling(task, activates, normalize, self.dimensions),
            priority=-self.priority if form == "sglang" else self.priority,
            cache_salt=self.cache_salt,
        )


class PoolingEncoder(Encoder):
    def __init__(self, body: PoolingBody, form: Form, base_model: str) -> None:
        super().__init__(body.decode(form, base_model))
        self._body, self._form = body, form

    def whole(self, events: Events) -> Any:
        data = [self._item(*item) for item in self._collect(events).items()]
        if self._form == "sglang":
            return data if self._body._is_batch else data[0]
        tokens = sum(len(started.prompt) for started in self._starts.values())
        return {
            "id": self.request.id,
            "object": "list",
            "created": int(time.time()),
            "model": self.request.model,
            "data": data,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }

    def chunks(self, events: Events) -> list[Json]:
        raise TypeError("a pooling request is never a stream")

    def _item(self, index: int, output: ChoiceOutput) -> Json:
        assert output.pooled is not None
        values = output.pooled.values
        if self._form == "classify":
            label, probs = output.pooled.label, values.tolist()
            return {"index": index, "label": label, "probs": probs, "num_classes": len(probs)}
        if self._body.encoding_format == "base64":
            encoded = base64.b64encode(values.astype("<f4").tobytes()).decode()
        else:
            encoded = values.tolist()
        if self._form == "sglang":
            tokens = len(self._starts[index].prompt)
            meta = {"id": f"{self.request.id}-{index}", "prompt_tokens": tokens}
            return {"embedding": encoded, "meta_info": meta}
        key = "data" if self._form == "pooling" else "embedding"
        return {"index": index, "object": self._form, key: encoded}
