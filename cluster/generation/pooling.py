"""A pooling request's prompts: what the engine is asked, and what becomes of its vectors."""

import numpy as np
import torch
from torch import Tensor

from cluster.adapters.registry import ResolvedModel
from cluster.errors import EngineError, InvalidRequestError
from cluster.generation.events import Event, Finished, Pooled, Started
from cluster.generation.prompt import Rendered, engine_request, tokenized
from cluster.generation.request import GenerationRequest, PoolingTask
from worker.messages import (
    Capacity,
    EngineCoreOutput,
    Finish,
    PoolingParams,
    SamplingParams,
)

ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "classify": "/classify",
    "token_classify": "/pooling",
}


def check_task(request: GenerationRequest, model: ResolvedModel, capacity: Capacity) -> None:
    """Raises `InvalidRequestError`, with the model's task, if it cannot do what is asked."""
    own, pooling = model.abilities, request.pooling
    if pooling is None:
        asked, can = "generate", own.generates and capacity.generates
    else:
        asked = pooling.task or "pool"
        can = own.task != "generate" and asked.replace("token_embed", "embed") in (own.task, "pool")
    if not can:
        subject = "the adapter" if model.adapter else "the model"
        remedy = f"ask {ROUTES[own.task]}"
        if own.task == "generate" and not capacity.generates:
            remedy = "and its checkpoint has no LM head"
        elif own.task == "generate" and asked == "embed":
            remedy += ", or start the server with --runner pooling"
        message = f"{subject} cannot {asked}: its task is {own.task}; {remedy}"
        raise InvalidRequestError(message, "model")
    if pooling and own.refusal:
        raise InvalidRequestError(f"the base model's {own.refusal}", "model")


class PoolingChoice:
    """Like `Choice`, for one prompt of a request that `check_task` has passed.

    The constructor blocks to tokenize, and raises `InvalidRequestError`.
    """

    generated = 0

    def __init__(
        self, index: int, request: GenerationRequest, rendered: Rendered, model: ResolvedModel,
        capacity: Capacity,
    ) -> None:  # fmt: skip
        assert request.pooling is not None
        assert model.abilities.task != "generate"
        self.index, self._model, self._options = index, model, request.pooling
        self.finish: Finish | None = None
        self._task: PoolingTask = request.pooling.task or model.abilities.task
        tokens, images = tokenized(rendered, request, model, capacity.room(model.adapter))
        self._params = params = self._pooling_params(tokens)
        self.engine_request = engine_request(
            request, index, tokens, model, SamplingParams(0), images=images, pooling=params
        )
        width = model.abilities.labels if params.scored else model.abilities.hidden_size
        if (dimensions := request.pooling.dimensions) and (params.scored or dimensions > width):
            message = f"dimensions can only shorten an embedding, and this has {width} values"
            raise InvalidRequestError(message, "dimensions")
        self.size = width * (1 if params.summed else len(params.positions))  # the result's values
        self._events: list[Event] = []

    def add(self, replica: str, output: EngineCoreOutput) -> None:
        """Raises `EngineError` if the output is an error."""
        if output.finish == "error":
            raise EngineError(output.error)
        self.finish, request = output.finish, self.engine_request
        digest = request.files_digest
        started = Started(
            request.prompt, self._model.tokenizer, replica, digest, output.cached_tokens, None, None
        )
        rows = torch.from_numpy(np.concatenate([own for own in output.pooled if len(own)]))
        self._events = [started, self._result(rows), Finished("stop", None)]

    def take_events(self) -> list[Event]:
        return self._events

    def _pooling_params(self, tokens: list[int]) -> PoolingParams:
        pooler, every = self._model.abilities.pooler, range(len(tokens))
        if self._task == "classify":  # as in transformers
            last = next((at for at in reversed(every) if tokens[at] != pooler.pad_token_id), 0)
            return PoolingParams(every[last : last + 1], scored=True)
        if self._task == "embed":
            positions = {"LAST": every[-1:], "CLS": every[:1], "MEAN": every}[pooler.pooling_type]
            return PoolingParams(positions, summed=pooler.pooling_type == "MEAN")
        return PoolingParams(every, scored=self._task == "token_classify")

    def _result(self, rows: Tensor) -> Pooled:
        pooler, options, label = self._model.abilities.pooler, self._options, None
        if self._task in ("embed", "classify"):
            rows = rows.sum(0) / len(self._params.positions)
        if not self._params.scored:
            rows = rows[..., : options.dimensions]
            if pooler.normalize if options.normalize is None else options.normalize:
                rows = torch.nn.functional.normalize(rows, dim=-1)
            return Pooled(rows.numpy())
        if self._task == "classify":
            label = dict(pooler.labels).get(best := int(rows.argmax()), f"LABEL_{best}")
        activates = (
            pooler.use_activation if options.use_activation is None else options.use_activation
        )
        if activates and pooler.problem_type != "regression":
            is_independent = (
                rows.shape[-1] == 1 or pooler.problem_type == "multi_label_classification"
            )
            rows = rows.sigmoid() if is_independent else rows.softmax(-1)
        return Pooled(rows.numpy(), label)
