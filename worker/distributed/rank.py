"""The main loops of a tensor-parallel group: the leader (rank 0) and its followers.

The leader first sends its client the `Capacity`. It then receives the messages that `Engine.handle`
accepts. It sends `SchedulerStats` for each `Ping`, and a list of `EngineCoreOutput` for each step
that has outputs.
"""

import gc
import socket
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from lora.group import TPGroup
from lora.layout import Shard
from worker.config import EngineConfig
from worker.distributed.link import Address, RankListener, connect
from worker.engine import Engine
from worker.rank_plan import RankPlan
from worker.runner.runner import ModelRunner
from worker.weights.checkpoint import Checkpoint


def run_leader(config: EngineConfig, listener: RankListener) -> None:
    """Run rank 0: wait for the group, load the model, and serve until a connection closes."""
    client, followers = listener.admit(config.tensor_parallel_size - 1)
    group = _host_group(config, listener.address.host, followers) if followers else TPGroup()
    rank_plan = RankPlan(config)
    engine = Engine(rank_plan, Checkpoint.checked(config.model, rank_plan.spec), group, followers)
    _freeze_gc()
    client.send(engine.runner.capacity)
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
        rank_plan = RankPlan(config, rank)
        weights = Checkpoint.checked(config.model, rank_plan.spec)
        runner = ModelRunner(rank_plan, weights, group, leader)
        _freeze_gc()
        with suppress(EOFError, ConnectionError):
            while True:
                runner.launch(leader.recv())


def join_group(config: EngineConfig, rank: int, store: dist.Store) -> TPGroup:
    """Initialize this process's default `torch.distributed` process group."""
    backend, size = "nccl" if config.on_gpu else "gloo", config.tensor_parallel_size
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return TPGroup(Shard(rank, size), dist.group.WORLD)


def _host_group(config: EngineConfig, host: str, followers: list[Connection]) -> TPGroup:
    """Start the rendezvous store on rank 0, send its port to the followers, and join the group."""
    # Bind the socket here, because `TCPStore` would otherwise listen on every interface.
    listener = socket.create_server((host, 0))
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
    torch.cuda.set_device(index)
