"""The resident loops of a tensor-parallel group. Each ends when its link closes.

The client sends rank 0 a `Request`, an `Abort`, a `Hold` or a `Ping`. It receives the `Capacity`
once, and then a list of `Update` for each step and a `Stats` for each ping.
"""

import gc
import socket
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from lora.group import Group
from lora.layout import Shard
from worker.config import EngineConfig
from worker.distributed.link import Address, Door, connect
from worker.engine import Engine
from worker.messages import Abort, Hold, Request
from worker.rank_plan import Blueprint
from worker.runner.runner import Runner
from worker.weights.checkpoint import Checkpoint


def lead(config: EngineConfig, door: Door) -> None:
    client, followers = door.admit(config.tensor_parallel_size - 1)
    group = _host_group(config, door.address.host, followers) if followers else Group()
    blueprint = Blueprint(config)
    engine = Engine(blueprint, Checkpoint.checked(config.model, blueprint.spec), group, followers)
    _settle()
    client.send(engine.runner.capacity)
    with suppress(EOFError, ConnectionError):
        while True:
            if engine.idle:
                wait([client, *engine.news])
            while client.poll():
                _obey(client, engine)
            if updates := engine.step():
                client.send(updates)
    for link in (client, *followers):
        link.close()


def follow(config: EngineConfig, rank: int, address: Address) -> None:
    with connect(address, "follower") as leader:
        store = dist.TCPStore(address.host, leader.recv(), config.tensor_parallel_size)
        group = join_group(config, rank, store)
        blueprint = Blueprint(config, rank)
        runner = Runner(blueprint, Checkpoint.checked(config.model, blueprint.spec), group, leader)
        _settle()
        with suppress(EOFError, ConnectionError):
            while True:
                runner.launch(leader.recv())


def join_group(config: EngineConfig, rank: int, store: dist.Store) -> Group:
    backend, size = "nccl" if config.on_gpu else "gloo", config.tensor_parallel_size
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return Group(Shard(rank, size), dist.group.WORLD)


def _host_group(config: EngineConfig, host: str, followers: list[Connection]) -> Group:
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    for follower in followers:
        follower.send(port)
    size = config.tensor_parallel_size
    store = dist.TCPStore(host, port, size, is_master=True, master_listen_fd=listener.detach())
    return join_group(config, 0, store)


def _obey(client: Connection, engine: Engine) -> None:
    message = client.recv()
    if isinstance(message, Request):
        engine.submit(message)
    elif isinstance(message, Abort):
        engine.scheduler.abort(message.id)
    elif isinstance(message, Hold):
        engine.scheduler.adapters.hold(message)
    else:
        client.send(engine.scheduler.stats())


def _settle() -> None:
    """Keep the garbage collector from walking start-up's objects in the middle of a step."""
    gc.collect()
    gc.freeze()


def use_threads(count: int) -> None:
    from lora.kernels.simd import jit  # a GPU rank never needs Numba

    jit.use_threads(count)


def use_gpu(index: int) -> None:
    torch.cuda.set_device(index)
