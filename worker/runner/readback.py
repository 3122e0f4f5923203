"""A step's results on their way from the device to the host."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from worker.messages import Logprobs
from worker.scheduler.step import ModelRunnerOutput


def to_host(tensor: Tensor) -> Tensor:
    """Start a copy that may be read only after a later fence has passed."""
    return tensor.to("cpu", non_blocking=True)


class LogprobsTensors:
    """The log-probabilities of chosen tokens, and of each row's best alternatives."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: list[int]) -> None:
        logprobs = logits.log_softmax(1)
        chosen = logprobs.gather(1, tokens[:, None].long())
        top = logprobs.topk(min(max(alternatives), logits.shape[1]))
        ranks = (logprobs > chosen).sum(1) + 1
        self._columns = [to_host(x) for x in (chosen[:, 0], ranks, top.indices, top.values)]
        self._alternatives = alternatives

    def read(self) -> list[Logprobs]:
        rows = zip(self._alternatives, *(column.tolist() for column in self._columns), strict=True)
        return [
            Logprobs(logprob, rank, _possible(tokens[:count], values[:count]))
            for count, logprob, rank, tokens, values in rows
        ]


def _possible(tokens: list[int], values: list[float]) -> list[tuple[int, float]]:
    """Tokens that only another row's adapter has are no alternatives."""
    return [entry for entry in zip(tokens, values, strict=True) if entry[1] != -torch.inf]


@dataclass
class Readback:
    """Each result lies beside the seats of its rows."""

    tokens: tuple[list[int], Tensor] | None = None
    logprobs: tuple[list[int], LogprobsTensors] | None = None
    prompt_logprobs: list[tuple[int, LogprobsTensors]] = field(default_factory=list)
    fence: torch.cuda.Event | None = None

    def wait(self) -> ModelRunnerOutput:
        if self.fence is not None:
            self.fence.synchronize()
        outcome = ModelRunnerOutput()
        if self.tokens:
            outcome.tokens = dict(zip(self.tokens[0], self.tokens[1].tolist(), strict=True))
        if self.logprobs:
            outcome.logprobs = dict(zip(self.logprobs[0], self.logprobs[1].read(), strict=True))
        for req_index, scores in self.prompt_logprobs:
            outcome.prompt_logprobs.setdefault(req_index, []).extend(scores.read())
        return outcome
