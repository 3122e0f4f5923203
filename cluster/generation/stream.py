"""Running a request's choices side by side, as one stream of events."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from cluster.control.messages import OverloadedError
from cluster.generation.choice import Choice
from cluster.generation.events import Events
from cluster.generation.limits import RequestQuota, ResponseSize
from cluster.generation.metering import RequestMeter
from cluster.generation.pooling import PoolingChoice
from cluster.generation.trace import current_trace
from cluster.transport.client import EngineClient
from worker.messages import EngineCoreOutput

AnyChoice = Choice | PoolingChoice


class ChoiceRunner:
    """Has a task for each choice that is with the engines, and starts more as the quota allows."""

    def __init__(
        self,
        choices: Sequence[AnyChoice],
        client: EngineClient,
        quota: RequestQuota,
        size: ResponseSize,
        meter: RequestMeter | None,
    ) -> None:
        self._meter, self._trace = meter, current_trace.get()
        self._choices, self._client, self._quota, self._size = choices, client, quota, size
        self._unstarted, self._tasks = deque(choices), set[asyncio.Task[None]]()
        self._unfinished, self._unreported = len(choices), set[int]()
        self._wakeup, self._errors = asyncio.Event(), list[BaseException]()
        self._has_begun = self._is_stream = False

    async def run(self, stream: bool) -> AsyncGenerator[Events]:
        """Yields all the events at the end, or with `stream`, those since the last yield.

        One choice's failure, or closing this generator, aborts all that still run.
        """
        self._is_stream = stream
        try:
            self._start_more()
            while self._unfinished or self._unreported:
                await self._wakeup.wait()
                self._wakeup.clear()
                if self._errors:
                    raise self._errors[0]
                indices, self._unreported = sorted(self._unreported), set()
                yield {index: self._choices[index].take_events() for index in indices}
        finally:
            self._unstarted.clear()
            for task in self._tasks:
                task.cancel()

    def _start_more(self) -> None:
        waiting = self._unstarted
        while waiting and self._quota.take(waiting[0].index, waiting[0].engine_request):
            self._tasks.add(task := asyncio.create_task(self._run_choice(waiting.popleft())))
            task.add_done_callback(self._on_task_done)

    async def _run_choice(self, choice: AnyChoice) -> None:
        # Once the answer has begun it is too late for a 429, so a full queue must take the rest.
        request = replace(choice.engine_request, accepted=self._has_begun, traced=bool(self._trace))
        try:
            async with aclosing(self._client.generate(request)) as outputs:
                async for replica, output in outputs:
                    if self._trace:
                        self._trace.add_output(choice.index, replica, output)
                    if not output.progress:
                        self._on_output(choice, replica, output)
                    if choice.finish:
                        break
        except OverloadedError:
            if request.accepted or not self._has_begun:
                raise
            await self._run_choice(choice)

    def _on_output(self, choice: AnyChoice, replica: str, output: EngineCoreOutput) -> None:
        self._size.add_token()
        choice.add(replica, output)
        if self._meter:
            self._meter.count(choice.index, output)
        self._has_begun = True
        self._unreported.add(choice.index)
        if choice.finish:
            self._unfinished -= 1
            self._quota.on_finish(choice.index)
        elif choice.generated == 1:
            self._quota.on_first_token(choice.index)
        self._start_more()
        if self._is_stream or not self._unfinished:
            self._wakeup.set()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.append(error)
            self._wakeup.set()
