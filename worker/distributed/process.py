"""A rank as a plain child process, for a group on one machine that has no Ray."""

import sys
from multiprocessing.connection import Connection

from worker.config import EngineConfig
from worker.distributed import rank
from worker.distributed.link import RankListener


def run(config: EngineConfig, index: int, threads: int, parent: Connection) -> None:
    """Rank 0 tells the parent its address, and the parent tells the others."""
    if config.on_gpu:
        rank.use_gpu(index)
    else:
        rank.use_threads(threads)
    if index == 0:
        listener = RankListener("127.0.0.1")
        parent.send(listener.address)
        rank.run_leader(config, listener)
    else:
        rank.run_follower(config, index, parent.recv())


if __name__ == "__main__":
    link = Connection(int(sys.argv[1]))
    config, index, threads = link.recv()
    run(config, index, threads, link)
