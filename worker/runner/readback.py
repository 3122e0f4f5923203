"""Asynchronous copies of a step's results from the device to the host."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from worker.messages import Logprobs
from worker.runner.sampler import rows_at_once
from worker.scheduler.step import ModelRunnerOutput


def to_host(tensor: Tensor) -> Tensor:
    """Start a copy to the host. Read the result only after a later CUDA event has completed."""
    return tensor.to("cpu", non_blocking=True)


class LogprobsTensors:
    """Computes logprobs on the device, and starts copying them to the host.

    `logits` is `[rows, vocabulary]` and `tokens` is `[rows]`. `alternatives` gives the number of
    top logprobs to report for each row.
    """

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        step, count = rows_at_once(logits), min(max(alternatives), logits.shape[1])
        self._parts = []
        for some_logits, some_tokens in zip(logits.split(step), tokens.split(step), strict=True):
            logprobs = some_logits.log_softmax(1)
            chosen, top = logprobs.gather(1, some_tokens[:, None].long()), logprobs.topk(count)
            ranks = (logprobs > chosen).sum(1) + 1
            self._parts.append([to_host(x) for x in (chosen[:, 0], ranks, top.indices, top.values)])
        self._alternatives = alternatives

    def read(self) -> list[Logprobs]:
        """One result for each row. The copies must have finished."""
        columns = (torch.cat(parts).tolist() for parts in zip(*self._parts, strict=True))
        rows = zip(self._alternatives, *columns, strict=True)
        return [
            Logprobs(logprob, rank, _top_logprobs(tokens[:count], values[:count]))
            for count, logprob, rank, tokens, values in rows
        ]


def _top_logprobs(tokens: list[int], values: list[float]) -> list[tuple[int, float]]:
    """Pair tokens with logprobs, omitting any at `-inf`, such as another adapter's added tokens."""
    return [entry for entry in zip(tokens, values, strict=True) if entry[1] != -torch.inf]


@dataclass
class Readback:
    """The pending results of a launched step."""

    tokens: tuple[list[int], Tensor] | None = None  # with each one's req_index
    logprobs: tuple[list[int], LogprobsTensors] | None = None  # with their indices in `tokens`
    prompt_logprobs: list[tuple[int, LogprobsTensors]] = field(default_factory=list)
    pooled: dict[int, Tensor] = field(default_factory=dict)
    fence: torch.cuda.Event | None = None  # completes when the copies to the host are done

    def wait(self) -> ModelRunnerOutput:
        """Block until the step has finished on the device, and return its results."""
        if self.fence is not None:
            self.fence.synchronize()
        output = ModelRunnerOutput()
        by_row: dict[int, Logprobs] = {}
        if self.logprobs:
            by_row = dict(zip(self.logprobs[0], self.logprobs[1].read(), strict=True))
        sampled = zip(self.tokens[0], self.tokens[1].tolist(), strict=True) if self.tokens else ()
        for row, (req_index, token) in enumerate(sampled):
            if req_index in output.tokens:
                output.after_draft.setdefault(req_index, []).append((token, by_row.get(row)))
            else:
                output.tokens[req_index], output.logprobs[req_index] = token, by_row.get(row)
        for req_index, scores in self.prompt_logprobs:
            output.prompt_logprobs.setdefault(req_index, []).extend(scores.read())
        for req_index, values in self.pooled.items():
            output.pooled[req_index] = values.numpy() if values.isfinite().all() else None
        return output
