"""Running a response's jobs side by side, and turning their updates into text."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from cluster.api.errors import ApiError
from cluster.api.openai.schema import GenerationBody
from cluster.control.messages import OverloadedError
from cluster.generation.limits import RequestQuota, ResponseSize
from cluster.generation.prepare import PreparedRequest
from cluster.text.detokenizer import Detokenizer, StopFilter
from cluster.transport.client import EngineClient
from worker.messages import EngineCoreOutput, Finish, Logprobs


@dataclass
class ChoiceDelta:
    """What one choice has gained since it was last reported."""

    index: int
    job: PreparedRequest
    first: bool
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token's text begins
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    finish: Finish | None = None
    stop_reason: str | int | None = None  # which of the request's own stops it was


class Choice:
    def __init__(self, index: int, job: PreparedRequest, body: GenerationBody) -> None:
        self.index, self.job, self._body = index, job, body
        self.replica = ""
        self.generated = self.cached = 0
        self.finished = False
        context = job.request.prompt if job.goes_on else []
        self._detokenizer = Detokenizer(
            job.tokenizer,
            context,
            body.skip_special_tokens,
            job.output_format.markers,
            bool(job.echo and job.echo.is_decoded),
        )
        self._filter = StopFilter(job.stops, body.include_stop_str_in_output)
        self._delta = ChoiceDelta(index, job, first=True)

    def add(self, output: EngineCoreOutput) -> None:
        if output.finish == "error":
            raise ApiError(output.error, status=400 if output.unfollowable else 500)
        delta, finish, detokenizer = self._delta, output.finish, self._detokenizer
        if self.generated == 0:
            delta.prompt_logprobs, self.cached = output.prompt_logprobs, output.cached_tokens
        if self._body.max_tokens == 0:
            finish = "length"
        else:
            self.generated += 1
            delta.tokens.append(output.token)
            delta.logprobs += [output.logprobs] if output.logprobs else []
            if finish != "stop" or self._body.include_stop_str_in_output:
                self._write(detokenizer.push(output.token))
                delta.offsets.append(detokenizer.offset)
                if detokenizer.hides(output.token):
                    self._write(self.job.tokenizer.piece(output.token), shown=False)
            else:
                self._write(detokenizer.flush())
                delta.offsets.append(detokenizer.length)
        if finish:
            self._write(detokenizer.flush())
        delta.finish = "stop" if self._filter.matched else finish
        is_own_token = output.token in self._body.stop_token_ids and finish == "stop"
        delta.stop_reason = self._filter.matched or (output.token if is_own_token else None)
        if delta.finish:
            delta.text += self._filter.flush()
        self.finished = delta.finish is not None

    def _write(self, text: str, shown: bool = True) -> None:
        if not self._filter.matched:
            armed = self.generated >= self._body.min_tokens
            self._delta.text += self._filter.push(text, armed, shown)

    def take(self) -> ChoiceDelta:
        delta, self._delta = self._delta, ChoiceDelta(self.index, self.job, first=False)
        return delta


async def run(
    choices: list[Choice],
    engine_client: EngineClient,
    stream: bool,
    share: RequestQuota,
    size: ResponseSize,
) -> AsyncGenerator[list[ChoiceDelta]]:
    """The choices' news: all at the end, or if streamed, as fast as the reader takes it.

    One choice's failure, or closing this generator, aborts all that still run.
    """
    runner = _Runner(choices, engine_client, stream, share, size)
    try:
        runner.start_more()
        while runner.unfinished or runner.unreported:
            await runner.wait()
            if runner.unreported and (size.may_send or not runner.unfinished):
                deltas = [choices[index].take() for index in sorted(runner.unreported)]
                runner.unreported.clear()
                yield deltas
    finally:
        runner.cancel()


class _Runner:
    """Has a task for each choice that is with the engines, and starts more as its share allows."""

    def __init__(
        self,
        choices: list[Choice],
        engine_client: EngineClient,
        stream: bool,
        share: RequestQuota,
        size: ResponseSize,
    ) -> None:
        self.unfinished, self.unreported = len(choices), set[int]()
        self._engine_client, self._stream, self._share, self._size = (
            engine_client,
            stream,
            share,
            size,
        )
        self._unstarted, self._tasks = deque(choices), set[asyncio.Task[None]]()
        self._news, self._errors = asyncio.Event(), list[BaseException]()
        self._has_begun = False

    def start_more(self) -> None:
        while self._unstarted and self._share.take(
            self._unstarted[0].index, self._unstarted[0].job
        ):
            self._tasks.add(task := asyncio.create_task(self._follow(self._unstarted.popleft())))
            task.add_done_callback(self._on_end)

    async def wait(self) -> None:
        """Until there is something to report. Raises the first failure of any choice."""
        await self._news.wait()
        self._news.clear()
        if self._errors:
            raise self._errors[0]

    def cancel(self) -> None:
        self._unstarted.clear()
        for task in self._tasks:
            task.cancel()

    async def _follow(self, choice: Choice) -> None:
        # Once the answer has begun it is too late for a 429.
        request = replace(choice.job.request, accepted=self._has_begun)
        try:
            async with aclosing(self._engine_client.generate(request)) as outputs:
                async for replica, output in outputs:
                    choice.replica = replica
                    self._add(choice, output)
                    if choice.finished:
                        break
        except OverloadedError:
            if request.accepted or not self._has_begun:
                raise
            await self._follow(choice)

    def _add(self, choice: Choice, output: EngineCoreOutput) -> None:
        self._size.add_token(choice.job)
        choice.add(output)
        self._has_begun = True
        self.unreported.add(choice.index)
        if choice.finished:
            self.unfinished -= 1
            self._share.ended(choice.index)
        elif choice.generated == 1:
            self._share.begun(choice.index)
        self.start_more()
        if self._stream or not self.unfinished:
            self._news.set()

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.append(error)
            self._news.set()
