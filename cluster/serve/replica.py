"""A Serve replica: it owns one tensor-parallel group, and lives only as long as all its ranks."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.client import EngineClient
from cluster.config import ServiceConfig
from cluster.engines import Progress, UnavailableError
from cluster.serve.rank import RankActor
from worker.link import connect
from worker.messages import Capacity, Request, Stats

# CPU ranks divide a node's cores among themselves, and there may be more ranks than cores.
TOKEN_CPU = 0.01


def bundles(config: ServiceConfig) -> list[dict[str, float]]:
    """The placement group: the replica itself, and then each rank."""
    rank = {"CPU": TOKEN_CPU} | ({"GPU": 1.0} if config.engine.on_gpu else {})
    return [{"CPU": TOKEN_CPU}] + [rank] * config.engine.tensor_parallel_size


class Replica:
    async def __init__(self, config: ServiceConfig) -> None:  # type: ignore[misc]
        self._id = serve.get_replica_context().replica_id.unique_id
        self._ranks = [_start_rank(i, bundle) for i, bundle in enumerate(bundles(config)) if i]
        places = await asyncio.gather(*(rank.place.remote() for rank in self._ranks))
        address = await self._ranks[0].open_door.remote()
        sharers = len(self._ranks) * config.replicas
        runs = []
        for index, (rank, (node, _)) in enumerate(zip(self._ranks, places, strict=True)):
            gpus = [gpu for other, gpu in places if other == node and gpu]
            runs.append(
                asyncio.ensure_future(rank.run.remote(config.engine, index, address, gpus, sharers))
            )

        connecting = asyncio.ensure_future(asyncio.to_thread(connect, address, "client"))
        self._client = EngineClient(await _unless_a_rank_ends(connecting, runs))
        await _unless_a_rank_ends(self._client.capacity, runs)
        self._watcher = asyncio.create_task(self._watch(runs, config.step_timeout))

    async def generate(self, request: Request, incremental: bool) -> AsyncGenerator[Progress]:
        async with aclosing(self._client.generate(request, incremental)) as stream:
            async for updates in stream:
                yield Progress(self._id, updates)

    async def capacity(self) -> Capacity:
        self._client.check()
        return self._client.capacity.result()

    async def stats(self) -> tuple[str, Stats]:
        return self._id, await self._client.stats()

    async def check_health(self) -> None:
        """Serve does not watch a replica's actors. When this raises, it replaces them all."""
        self._client.check()

    async def _watch(self, runs: list[asyncio.Future[None]], step_timeout: float) -> None:
        try:
            await _unless_a_rank_ends(asyncio.create_task(self._ping(step_timeout)), runs)
        except Exception as error:
            self._client.fail(f"a rank failed: {str(error).strip().splitlines()[-1]}")
        for rank in self._ranks:  # a survivor may be blocked in a collective
            ray.kill(rank)

    async def _ping(self, step_timeout: float) -> None:
        """Return once the group is lost. A stopped rank raises nothing, hence the deadline."""
        try:
            with suppress(UnavailableError):
                while True:
                    await asyncio.wait_for(self._client.stats(), step_timeout)
                    await asyncio.sleep(1)
        except TimeoutError:
            self._client.fail(f"a step took longer than --step-timeout, {step_timeout:g} s")


def _start_rank(index: int, bundle: dict[str, float]) -> Any:
    group = ray.util.get_current_placement_group()
    assert group is not None
    return (
        ray.remote(RankActor)
        .options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
    )


async def _unless_a_rank_ends(work: asyncio.Future[Any], runs: list[asyncio.Future[None]]) -> Any:
    """Act on the first rank that ends, since the others may never notice."""
    await asyncio.wait([work, *runs], return_when=asyncio.FIRST_COMPLETED)
    for run in runs:
        if run.done():
            run.result()
    if not work.done():
        raise UnavailableError("a rank left its group")
    return work.result()
