"""Joining a tensor-parallel group, and checking that its ranks can reach each other."""

import shutil
import threading
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from lora.group import TPGroup
from lora.layout import Shard
from worker.config import GIB, EngineConfig

CONNECT_S = 120  # for the first all-reduce, which hangs on a broken fabric
# Later, a rank may wait while another downloads the model. `--step-timeout` limits steps.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
CHECKED_VALUES = 1 << 20  # enough for NCCL to use the paths that a step's all-reduces take
MIN_SHARED_MEMORY = GIB


def join_group(config: EngineConfig, rank: int, store: dist.Store) -> TPGroup:
    """Initialize this process's default process group, on the current GPU if there is one.

    Raises `ValueError` unless an all-reduce gives the right sum in time.
    """
    backend, size = "nccl" if config.on_gpu else "gloo", config.tensor_parallel_size
    # With a device, NCCL connects at once, and need not guess the card from the rank.
    device = torch.device("cuda", torch.cuda.current_device()) if config.on_gpu else None
    is_right: Future[bool] = Future()

    def connect() -> None:
        try:
            if device:
                torch.cuda.set_device(device)  # each thread has its own current device
            dist.init_process_group(
                backend, None, COLLECTIVE_TIMEOUT, size, rank, store, device_id=device
            )
            dist.all_reduce(x := torch.full((CHECKED_VALUES,), rank + 1.0, device=device))
            is_right.set_result(bool((x == size * (size + 1) / 2).all()))
        except Exception as error:  # the waiting thread reports it
            is_right.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()  # a hung collective cannot be stopped
    try:
        problem = "" if is_right.result(CONNECT_S) else "gave a wrong sum"
    except TimeoutError:
        problem = f"did not end within {CONNECT_S} s"
    except RuntimeError as error:
        problem = f"failed ({' '.join(str(error).split()):.300})"
    if problem:
        raise ValueError(f"an all-reduce among the {size} ranks {problem}; {_remedy(config)}")
    return TPGroup(Shard(rank, size), dist.group.WORLD)


def _remedy(config: EngineConfig) -> str:
    if not config.on_gpu:
        return "set GLOO_SOCKET_IFNAME to a network interface that all their nodes share"
    if (size := shutil.disk_usage("/dev/shm").total) < MIN_SHARED_MEMORY:
        return f"/dev/shm has only {size >> 20} MiB, so give the container --shm-size 8g"
    return (
        "NCCL_DEBUG=INFO shows the cause. Try NCCL_P2P_DISABLE=1, or across nodes, set "
        "NCCL_SOCKET_IFNAME"
    )
