"""Running a response's jobs side by side, and turning their updates into text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from cluster.api.errors import ApiError
from cluster.api.jobs import Job
from cluster.api.schema import CompletionBody, GenerationBody
from cluster.api.text import Detokenizer, StopFilter
from cluster.engines import Engines, OverloadedError
from worker.messages import Finish, Logprobs, Request, Update


@dataclass
class Delta:
    """What one choice has gained since it was last reported."""

    index: int
    job: Job
    first: bool
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token's text begins
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    finish: Finish | None = None
    stop_reason: str | int | None = None  # which of the request's own stops it was


class Choice:
    def __init__(self, index: int, job: Job, body: GenerationBody) -> None:
        self.job, self._body = job, body
        self.replica = ""
        self.generated = self.cached = 0
        self.finished = self.unreported = False
        # A completion carries on from its prompt's text; a chat message starts afresh.
        context = job.request.prompt if isinstance(body, CompletionBody) else []
        self._detokenizer = Detokenizer(
            job.tokenizer, context, body.skip_special_tokens, job.dialect.markers
        )
        self._filter = StopFilter(body.stop, body.include_stop_str_in_output)
        self._delta = Delta(index, job, first=True)

    def add(self, update: Update) -> None:
        if update.finish == "error":
            raise ApiError(update.error, status=400 if update.unfollowable else 500)
        delta, finish, text = self._delta, update.finish, ""
        if self.generated == 0:
            delta.prompt_logprobs, self.cached = update.prompt_logprobs, update.cached_tokens
        if self._body.max_tokens == 0:
            finish = "length"
        else:
            self.generated += 1
            delta.tokens.append(update.token)
            delta.offsets.append(self._detokenizer.length)
            delta.logprobs += [update.logprobs] if update.logprobs else []
            if finish != "stop" or self._body.include_stop_str_in_output:
                text = self._detokenizer.push(update.token)
        if finish:
            text += self._detokenizer.flush()
        delta.text += self._filter.push(text, armed=self.generated >= self._body.min_tokens)
        delta.finish = "stop" if self._filter.matched else finish
        is_own_token = update.token in self._body.stop_token_ids and finish == "stop"
        delta.stop_reason = self._filter.matched or (update.token if is_own_token else None)
        if delta.finish:
            delta.text += self._filter.flush()
        self.finished, self.unreported = delta.finish is not None, True

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta(self._delta.index, self.job, first=False)
        self.unreported = False
        return delta


async def run(
    choices: list[Choice], engines: Engines, body: GenerationBody
) -> AsyncGenerator[list[Delta]]:
    """The choices' news: all at the end, or if streamed, as fast as the reader takes it.

    One choice's failure, or closing this generator, aborts all that still run.
    """
    news = asyncio.Event()

    async def follow(choice: Choice, request: Request) -> None:
        try:
            async with aclosing(engines.generate(request)) as stream:
                async for replica, update in stream:
                    choice.replica = replica
                    choice.add(update)
                    if body.stream or choice.finished:
                        news.set()
                    if choice.finished:
                        return
        except OverloadedError:
            if not any(other.generated or other.finished for other in choices):
                raise
            await follow(choice, replace(request, accepted=True))  # it is too late for a 429

    def on_end(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            errors.append(error)
            news.set()

    errors: list[BaseException] = []
    tasks = [asyncio.create_task(follow(choice, choice.job.request)) for choice in choices]
    for task in tasks:
        task.add_done_callback(on_end)
    try:
        while not all(choice.finished and not choice.unreported for choice in choices):
            await news.wait()
            news.clear()
            if errors:
                raise errors[0]
            due = body.stream or all(choice.finished for choice in choices)
            if due and (deltas := [choice.take() for choice in choices if choice.unreported]):
                yield deltas
    finally:
        for task in tasks:
            task.cancel()
