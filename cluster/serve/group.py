"""A replica's ranks as Ray actors: starting them, and detecting when one exits or freezes."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.config import ServiceConfig
from cluster.control.messages import ReplicaFailure
from cluster.logs import logger
from cluster.serve.rank import RankActor
from cluster.serve.rank_errors import group_failure, likeliest_cause
from cluster.transport.channel import Channel, dial

# A nominal CPU reservation for each actor. CPU ranks divide a node's cores among themselves, and
# there may be more ranks than cores.
NOMINAL_CPU = 0.01
# A GPU rank reserves a core for its step loop and its loader threads. It leaves room for the
# replica's own actor, so that a node with one core for each GPU is enough.
GPU_RANK = {"CPU": 1 - NOMINAL_CPU, "GPU": 1.0}
# A rank counts as frozen after this many seconds without answering a call. It answers on its second
# thread, so a long step does not delay the answer.
FROZEN_S = 15

Result = TypeVar("Result")


def bundles(config: ServiceConfig) -> list[dict[str, float]]:
    """A replica's placement group bundles: one for its own actor, and then one for each rank."""
    rank = GPU_RANK if config.engine.on_gpu else {"CPU": NOMINAL_CPU}
    return [{"CPU": NOMINAL_CPU}] + [rank] * config.engine.tensor_parallel_size


class WorkerGroup:
    """The rank actors of one tensor-parallel group. Create it in a replica's placement group."""

    def __init__(self, config: ServiceConfig) -> None:
        self._config = config
        self._ranks = [_start_rank(i, bundle) for i, bundle in enumerate(bundles(config)) if i]
        self._runs: list[asyncio.Future[None]] = []  # each rank's `RankActor.run` call

    async def start(self) -> Channel:
        """Start every rank, and return the channel to rank 0. The model is not loaded yet."""
        places = await asyncio.gather(*(rank.place.remote() for rank in self._ranks))
        if (nodes := len({node for node, _ in places})) > 1:
            logger.warning(
                "A replica's %d ranks lie on %d nodes, so every layer waits for the network",
                len(places),
                nodes,
            )
        address = await self._ranks[0].start_listener.remote()
        sharers = len(self._ranks) * self._config.replicas.most
        for index, (rank, (node, _)) in enumerate(zip(self._ranks, places, strict=True)):
            gpus = [gpu for other, gpu in places if other == node and gpu]
            run = rank.run.remote(self._config, index, address, gpus, sharers)
            self._runs.append(asyncio.ensure_future(run))
        return await self.unless_one_ends(dial(address))

    async def pids(self) -> list[int]:
        return [await rank.pid.remote() for rank in self._ranks]

    async def unless_one_ends(self, work: Awaitable[Result]) -> Result:
        """Await `work`, but raise as soon as any rank ends, with that rank's error if it has one.

        Otherwise `work` could wait forever, since the other ranks may never notice.
        """
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        await asyncio.wait([task, *self._runs], return_when=asyncio.FIRST_COMPLETED)
        if not task.done() or task.exception():
            task.cancel()
            # A failed rank's link closes at once, but on a busy node Ray reports its error later.
            await asyncio.wait(self._runs, timeout=FROZEN_S, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(self._runs, timeout=1)
            if errors := self._errors():
                raise likeliest_cause(errors)
            raise RuntimeError("a rank left its group")
        return cast(Result, task.result())

    async def ended(self) -> ReplicaFailure:
        """Wait until a rank ends, and return the cause."""
        await asyncio.wait(self._runs, return_when=asyncio.FIRST_COMPLETED)
        # When a rank is killed its peers raise too, and their errors may arrive first. Wait for the
        # rest, so that a kill is not reported as a crash.
        await asyncio.wait(self._runs, timeout=1)
        errors = self._errors()
        raised = [error.cause for error in errors if isinstance(error, RayTaskError)]
        return group_failure(raised, died=len(errors) - len(raised))

    def _errors(self) -> list[BaseException]:
        """The errors of the ranks that have ended. Ray's are also instances of what was raised."""
        return [error for run in self._runs if run.done() and (error := run.exception())]

    async def frozen(self) -> ReplicaFailure:
        """Wait until a rank stops answering, as after SIGSTOP, which raises no error.

        This counts one-second sleeps and does not read a clock, so that a pause of this process too
        does not make the ranks look frozen.
        """
        while True:
            answers = [asyncio.ensure_future(rank.pid.remote()) for rank in self._ranks]
            for _ in range(FROZEN_S):
                await asyncio.sleep(1)
                if all(answer.done() for answer in answers):
                    break
            else:
                return ReplicaFailure(f"a rank did not answer for {FROZEN_S} s")
            await asyncio.gather(*answers, return_exceptions=True)  # `ended` reports dead ranks

    def kill(self) -> None:
        for rank in self._ranks:  # a surviving rank may be blocked in a collective, and never exit
            ray.kill(rank)


def _start_rank(index: int, bundle: dict[str, float]) -> Any:
    group = ray.util.get_current_placement_group()
    assert group is not None
    strategy = PlacementGroupSchedulingStrategy(group, index)
    resources = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
    actor: Any = ray.remote(RankActor)
    return actor.options(max_concurrency=2, scheduling_strategy=strategy, **resources).remote()
