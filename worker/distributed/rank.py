"""The main loops of a tensor-parallel group: the leader (rank 0) and its followers.

The leader first sends its client the `Capacity`. It then receives the messages that `Engine.handle`
accepts. It sends `SchedulerStats` for each `Ping`, and a list of `EngineCoreOutput` for each step
that has outputs.
"""

import gc
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import torch.distributed as dist

from lora.group import TPGroup
from worker.config import EngineConfig
from worker.distributed.collectives import join_group
from worker.distributed.gpu_check import check_gpu
from worker.distributed.link import Address, RankListener, connect, listen_on
from worker.engine import Engine
from worker.rank_plan import RankPlan
from worker.runner.memory import on_this_card
from worker.runner.worker import Worker
from worker.weights.checkpoint import Checkpoint

# The longest that a load keeps the GIL from a launch. Python's default is 5 ms, a whole step.
SWITCH_INTERVAL_S = 0.0002


def run_leader(config: EngineConfig, listener: RankListener) -> None:
    """Run rank 0: wait for the group, load the model, and serve until a connection closes."""
    client, followers = listener.admit(config.tensor_parallel_size - 1)
    group = _host_group(config, listener.address.host, followers) if followers else TPGroup()
    rank_plan = plan_rank(config, group)
    engine = Engine(rank_plan, Checkpoint.checked(config.model, rank_plan.spec), group, followers)
    _freeze_gc()
    client.send(engine.worker.capacity)
    with suppress(EOFError, ConnectionError):
        while True:
            if engine.idle:
                wait([client, *engine.wakeups])
            while client.poll():
                if reply := engine.handle(client.recv()):
                    client.send(reply)
            if outputs := engine.step():
                client.send(outputs)
    for link in (client, *followers):
        link.close()


def run_follower(config: EngineConfig, rank: int, address: Address) -> None:
    """Run another rank: launch each step that the leader sends, until the connection closes."""
    with connect(address, "follower") as leader:
        store = dist.TCPStore(address.host, leader.recv(), config.tensor_parallel_size)
        group = join_group(config, rank, store)
        rank_plan = plan_rank(config, group)
        weights = Checkpoint.checked(config.model, rank_plan.spec)
        worker = Worker(rank_plan, weights, group, leader)
        _freeze_gc()
        with suppress(EOFError, ConnectionError):
            while True:
                worker.launch(leader.recv())


def plan_rank(config: EngineConfig, group: TPGroup) -> RankPlan:
    """This rank's plan. Raises `ValueError` if it cannot work, before any weight is downloaded."""
    rank_plan = RankPlan(config, group.shard.rank)
    return on_this_card(rank_plan, group) if config.on_gpu else rank_plan


def _host_group(config: EngineConfig, host: str, followers: list[Connection]) -> TPGroup:
    """Start the rendezvous store on rank 0, send its port to the followers, and join the group."""
    # Bind the socket here, because `TCPStore` would otherwise listen on every interface.
    listener = listen_on(host)
    port = listener.getsockname()[1]
    for follower in followers:
        follower.send(port)
    size = config.tensor_parallel_size
    store = dist.TCPStore(host, port, size, is_master=True, master_listen_fd=listener.detach())
    return join_group(config, 0, store)


def _freeze_gc() -> None:
    """Exempt start-up's objects from garbage collection, so that no step pauses to scan them."""
    gc.collect()
    gc.freeze()


def use_threads(count: int) -> None:
    """Set the number of threads for this process's CPU kernels."""
    from lora.kernels.simd import jit  # imported here, since a GPU rank does not need Numba

    jit.use_threads(count)


def use_gpu(index: int) -> None:
    """Run this process on a card. Raises `ValueError` with the remedy if that cannot work."""
    check_gpu(index)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
