"""The `message` object, and the events of its stream."""

import json

from cluster.api.anthropic.schema import MessagesBody
from cluster.api.blocks import Block, BlockEncoder
from cluster.api.errors import describe_as_anthropic
from cluster.types import Json

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# By the kind of block: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesEncoder(BlockEncoder):
    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body.as_chat().decode())

    def error_chunk(self, error: Exception) -> Json:
        return describe_as_anthropic(error)[1]

    def _answer(self) -> Json:
        return self._ending() | {
            "id": f"msg_{self.request.id.rpartition('-')[2]}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": list(map(_content, self._blocks)),
            "usage": self._usage(),
        }

    def _on_start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._answer()}]

    def _on_open(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _on_delta(self, block: Block, text: str) -> list[Json]:
        kind, key = DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _on_close(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _on_finish(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [last, {"type": "message_stop"}]

    def _ending(self) -> Json:
        finished = self._finished
        if finished and finished.reason == "stop" and isinstance(finished.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.matched}
        return {"stop_reason": finished and STOP_REASONS[finished.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        return {"input_tokens": len(self._starts[0].prompt), "output_tokens": self._generated[0]}


def _content(block: Block) -> Json:
    if block.kind == "call":  # in an answer that is not a stream, every call is complete
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
