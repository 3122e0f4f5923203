"""Runs a rank as a plain child process, for a group on one machine without Ray.

The script's one argument is the file descriptor of a connection to the parent process.
"""

import sys
from multiprocessing.connection import Connection

from worker.config import EngineConfig
from worker.distributed import rank
from worker.distributed.link import RankListener


def run(config: EngineConfig, index: int, threads: int, parent: Connection) -> None:
    """Run rank `index` until its group shuts down.

    Rank 0 sends its `Address` to the parent, which forwards it to the other ranks.
    """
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
