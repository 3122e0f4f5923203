"""The `response` object, and the events of its stream."""

import time
from itertools import count
from typing import Any

from cluster.api.blocks import Block, BlockEncoder
from cluster.api.errors import describe
from cluster.api.openai_responses.schema import ResponsesBody
from cluster.types import Json

# By the kind of block: the prefix of an item's id, and the name of its events.
PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
ECHOED = {
    "model", "instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice",
    "parallel_tool_calls", "reasoning", "text",
}  # fmt: skip


class ResponsesEncoder(BlockEncoder):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__(body.as_chat().decode())
        self._namespaces = body.namespaces()
        self._id, self._numbers = self.request.id.rpartition("-")[2], count()
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
        }
        self._head |= body.model_dump(include=ECHOED)

    def error_chunk(self, error: Exception) -> Json:
        problem = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        return self._event("failed", response=self._answer() | Json(status="failed", error=problem))

    def _answer(self) -> Json:
        is_cut = self._finished is not None and self._finished.reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed" if self._finished else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": [self._item(block) for block in self._blocks],
            "usage": self._usage() if self._finished else None,
        }

    def _on_start(self) -> list[Json]:
        return [self._event(name, response=self._answer()) for name in ("created", "in_progress")]

    def _on_open(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        empty = item | {"content": []} if block.kind == "text" else item
        chunks = [self._event("output_item.added", output_index=block.index, item=empty)]
        if block.kind == "text":
            chunks.append(self._about(block, "content_part.added", part=item["content"][0]))
        return chunks

    def _on_delta(self, block: Block, text: str) -> list[Json]:
        return [self._about(block, f"{EVENTS[block.kind]}.delta", delta=text)]

    def _on_close(self, block: Block) -> list[Json]:
        item, is_call = self._item(block), block.kind == "call"
        whole = {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
        chunks = [self._about(block, f"{EVENTS[block.kind]}.done", **whole)]
        if block.kind == "text":
            chunks.append(self._about(block, "content_part.done", part=item["content"][0]))
        return [*chunks, self._event("output_item.done", output_index=block.index, item=item)]

    def _on_finish(self) -> list[Json]:
        answer = self._answer()
        return [self._event(answer["status"], response=answer)]

    def _item(self, block: Block) -> Json:
        is_cut = self._finished and self._finished.reason == "length" and block is self._blocks[-1]
        item = Json(id=self._item_id(block), status="incomplete" if is_cut else "completed")
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            namespace = self._namespaces.get(block.name)
            return (
                item
                | {"type": "function_call"}
                | call
                | ({"namespace": namespace} if namespace else {})
            )
        part = Json(type=EVENTS[block.kind], text=block.text)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        return item | {
            "type": "message",
            "role": "assistant",
            "content": [part | {"annotations": []}],
        }

    def _item_id(self, block: Block) -> str:
        return f"{PREFIXES[block.kind]}_{self._id}{block.index}"

    def _about(self, block: Block, name: str, /, **fields: Any) -> Json:
        place = Json(item_id=self._item_id(block), output_index=block.index)
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, **place, **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def _usage(self) -> Json:
        started, generated = self._starts[0], self._generated[0]
        thoughts = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        thought_tokens = min(len(started.tokenizer.encode(thoughts, False)), generated)
        return {
            "input_tokens": len(started.prompt),
            "input_tokens_details": {
                "cached_tokens": started.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": thought_tokens},
            "total_tokens": len(started.prompt) + generated,
        }
