"""What one request used and where its time went, for its line in the log."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from cluster.generation.request import GenerationRequest
from cluster.types import Json
from worker.messages import EngineCoreOutput, Phase, Request
from worker.scheduler.progress import PhaseTimer

PHASES: tuple[Phase, ...] = "queue", "load", "prefill", "decode"
LONGEST_TEXT = 300  # of a caller's text in the log


@dataclass
class RequestTrace:
    """Tokens are counted over all of a request's choices. The rest is about the first one.

    All time before an engine starts on the request counts as time in the queue.
    """

    timer: PhaseTimer = field(default_factory=lambda: PhaseTimer(time.monotonic()))
    request: GenerationRequest | None = None
    digest: str | None = None
    replica: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    error: Exception | None = None  # which ended its generation
    is_abandoned: bool = False  # whether its caller left before the end
    _started: set[int] = field(default_factory=set)  # the choices that have a result

    def add_choices(self, choices: list[Request], n: int) -> None:
        """`choices` are the engine's requests, with `n` for each prompt."""
        self.prompt_tokens += sum(len(choice.prompt) for choice in choices[::n])
        self.digest = choices[0].files_digest

    def add_output(self, index: int, replica: str, output: EngineCoreOutput) -> None:
        """Record an output of the choice with this index."""
        assert self.request is not None
        if index == 0:
            self.replica = replica
            self._advance(output)
        self.completion_tokens += output.token >= 0 and self.request.max_tokens != 0
        if not output.progress and index not in self._started:
            self._started.add(index)
            self.cached_tokens += output.cached_tokens * (index % self.request.n == 0)

    def fields(self) -> Json:
        self.timer.enter(self.timer.phase, time.monotonic())
        return {
            "id": self.request and self.request.id[:LONGEST_TEXT],
            "model": self.request and self.request.model[:LONGEST_TEXT],
            "digest": self.digest,
            "replica": self.replica,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
        } | {f"{phase}_ms": round(1e3 * self.timer.seconds[phase], 1) for phase in PHASES}

    def _advance(self, output: EngineCoreOutput) -> None:
        timer = self.timer
        if timer.phase == "decode" or output.finish == "error":
            return
        timer.enter(output.progress.phase if output.progress else "decode", time.monotonic())
        if progress := output.progress:
            # The report waited for the end of a step, so the engine's own times are the true ones.
            queue_s = sum(timer.seconds.values()) - progress.load_s - progress.prefill_s
            timer.seconds["queue"], timer.seconds["load"] = max(0, queue_s), progress.load_s
            timer.seconds["prefill"] = progress.prefill_s


# The trace of the request that the present task serves, if requests are logged.
current_trace = ContextVar[RequestTrace | None]("current_trace", default=None)
